"""What the report says of how rows fared in the tokenizer."""

from collections import Counter
from collections.abc import Sequence

from kgdist.data.examples import Examples
from kgdist.data.tokenizer import UNK, Tokenizer
from kgdist.records import Conversation

RESPELT, UNREAD_SYSTEM = "characters of responses spelt in others", "with a system prompt that is not read"


def token_notes(rows: Sequence[Conversation], examples: Examples, tokenizer: Tokenizer) -> dict[str, int]:
    targets = examples.target.values
    notes = {"target tokens": len(targets), "unknown target tokens": int((targets == UNK).sum())}
    if not tokenizer.is_verbatim:
        return notes | {UNREAD_SYSTEM: sum(bool(row.system) for row in rows)}
    said = Counter("".join(row.response or "" for row in rows))
    return notes | {RESPELT: sum(said[character] for character in tokenizer.lacking("".join(said)))}
