"""`kgdist import`: pick a format's reader, and write what it yields."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from kgdist import files
from kgdist.config import Config
from kgdist.errors import KgdistError
from kgdist.inputs import sources
from kgdist.inputs.importers import dialogues, dstc, knowledge_track
from kgdist.outputs import Output, require_apart
from kgdist.records import Conversation, Fact, unusual
from kgdist.text import sentences

# A reader takes files and their encoding. It yields conversations, facts, and the reason for each omission.
Reader = Callable[[Sequence[Path], str], Iterator[Conversation | Fact | str]]
READERS: dict[str, Reader] = {
    "dstc7": dstc.read_dstc7,
    "dstc9": knowledge_track.read_knowledge_track,
    "dstc10": knowledge_track.read_knowledge_track,
    "dstc11": knowledge_track.read_knowledge_track,
    "parlai": dialogues.read_parlai,
    "fbdialog": dialogues.read_parlai,
    "messages": dialogues.read_messages,
    "sharegpt": dialogues.read_messages,
    "lines": dialogues.read_aligned,
}


class Imported(msgspec.Struct):
    written: dict[str, int]  # rows, by file
    left_out: dict[str, int]  # by reason


def _shaped(item: Conversation | Fact, config: Config) -> list[Conversation] | list[Fact]:
    split = sentences if config.knowledge.split_sentences else lambda text: [text]
    if isinstance(item, Fact):
        return [replace(item, text=text) for text in split(item.text)]
    facts = [text for fact in item.facts for text in split(fact)] if item.facts else None
    roles = item.roles and unusual(item.roles[-config.history :])
    return [replace(item, context=item.context[-config.history :], facts=facts, roles=roles)]


def convert(format_name: str, patterns: Sequence[str], config: Config) -> Imported:
    """Write `conversations.jsonl`, and `facts.jsonl` if the format has entities, to `paths.out`."""
    if format_name.lower() not in READERS:
        raise KgdistError(f"unknown format {format_name}; choose from {', '.join(READERS)}")
    paths, out = sources.expand(patterns), Path(config.paths.out)
    targets: dict[type, Path] = {Conversation: out / "conversations.jsonl", Fact: out / "facts.jsonl"}
    outputs = {kind: Output(target, config.overwrite) for kind, target in targets.items()}
    require_apart(targets.values(), paths)
    written: Counter[type] = Counter()
    left_out: Counter[str] = Counter()
    with files.scratch_folder(out) as scratch:
        with (scratch / "Conversation").open("wb") as conversations, (scratch / "Fact").open("wb") as facts:
            for item in READERS[format_name.lower()](paths, config.reader.encoding):
                if isinstance(item, str):
                    left_out[item] += 1
                    continue
                rows = _shaped(item, config)
                (facts if isinstance(item, Fact) else conversations).write(files.json_lines(rows))
                written[type(item)] += len(rows)
        if not written[Conversation]:
            raise KgdistError(f"{', '.join(map(str, paths))}: no conversation found in the {format_name} format")
        moves = [(scratch / kind.__name__, outputs[kind]) for kind in written]
        for new, output in moves:
            if output.is_taken and files.checksum(output.path) != files.checksum(new):
                output.require_replaceable()
        for new, output in moves:
            with files.staged(output.path) as place:
                output.note(new.rename(place))
    return Imported({str(targets[kind]): count for kind, count in written.items()}, dict(left_out))
