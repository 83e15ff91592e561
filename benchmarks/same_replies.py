"""Whether transformers, and llama.cpp if it is given, say of an export what kgdist's greedy search does.

python -m benchmarks.same_replies --model RUN --data DATA [--gguf FILE --llama-server PROGRAM]
"""

import argparse
import contextlib
import itertools
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

import transformers

from kgdist.config import DecodeConfig
from kgdist.data.dataset import Dataset
from kgdist.data.examples import encode_rows
from kgdist.decoding.search import Searcher
from kgdist.models.card import export_folder
from kgdist.models.export import load_export
from kgdist.records import Conversation, usual_roles

Chat = list[dict[str, str]]
Runtime = Callable[[Chat, Chat], tuple[str, int]]  # from messages and documents to a reply, and the prompt's length
_TOKENS = 128


def as_chat(row: Conversation) -> tuple[Chat, Chat]:
    turns = [*zip(row.roles or usual_roles(len(row.context)), row.context)]
    messages = [{"role": role, "content": text} for role, text in [("system", row.system), *turns] if text]
    titled = zip(row.fact_entities or itertools.repeat(""), row.facts or ())
    return messages, [{"title": title, "text": text} for title, text in titled]


def in_transformers(folder: str) -> Runtime:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network: Any = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def reply(messages: Any, documents: Chat) -> tuple[str, int]:
        inputs: Any = tokenizer.apply_chat_template(
            messages, documents=documents, add_generation_prompt=True, return_tensors="pt"
        )
        said = network.generate(**inputs, max_new_tokens=_TOKENS)[0, (read := inputs["input_ids"].shape[1]) :]
        return str(tokenizer.decode(said, skip_special_tokens=True)), read

    return reply


@contextlib.contextmanager
def in_llama_cpp(program: str, gguf: str) -> Iterator[Runtime]:
    """Its keys and values are kept in fp32, as kgdist's are."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --jinja -t 1 -c 2048 -np 1 -ctk f32 -ctv f32 -fa off --log-disable"
    client, address = urllib.request.build_opener(urllib.request.ProxyHandler({})), f"http://127.0.0.1:{port}"

    def reply(messages: Chat, documents: Chat) -> tuple[str, int]:
        body = {"messages": messages, "chat_template_kwargs": {"documents": documents}}
        content = json.dumps(body | {"temperature": 0, "max_tokens": _TOKENS}).encode()
        answer = json.load(client.open(f"{address}/v1/chat/completions", content))
        return answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]

    def is_ready() -> bool:
        with contextlib.suppress(OSError):
            return client.open(f"{address}/health").status == 200
        return False

    with subprocess.Popen([program, "-m", gguf, *flags.split()]) as server:
        try:
            while not is_ready():
                if server.poll() is not None:
                    raise SystemExit(f"{program} ended with status {server.returncode}")
                time.sleep(0.2)
            yield reply
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--data"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--gguf")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--rows", type=int, default=20)
    arguments = parser.parse_args()

    export, rows = load_export(arguments.model), Dataset(arguments.data).rows("grounded", "test")[: arguments.rows]
    for number, row in enumerate(rows):  # other runtimes cut no context, so all get the turns that kgdist reads whole
        while len(row.context) > 1 and len(export.tokenizer.encode(" x ".join(row.context))) > (
            export.tokenizer.config.max_source_tokens - len(row.context)
        ):
            row.context, row.roles = row.context[1:], None
        row.facts = [] if number % 5 == 4 else row.facts
        row.fact_entities, row.system = row.fact_entities if row.facts else None, "Be brief." * (number % 3 == 2)
    greedy = DecodeConfig(method="greedy", max_length=_TOKENS, max_tokens=_TOKENS, precision="fp32")
    ours = [
        (found[0].text, export.model.prompt_tokens(encode_rows([row], export.tokenizer)))
        for row, found in zip(rows, Searcher(export.model, export.tokenizer, greedy).search(rows))
    ]
    print(f"kgdist: {len(ours)} replies, of which {sum(export.tokenizer.declines(text) for text, _ in ours)} decline")
    with contextlib.ExitStack() as stack:
        runtimes = {"transformers": in_transformers(str(export_folder(arguments.model)))}
        if arguments.gguf:
            runtimes["llama.cpp"] = stack.enter_context(in_llama_cpp(arguments.llama_server, arguments.gguf))
        for name, runtime in runtimes.items():
            theirs = [(text.strip(), read) for text, read in (runtime(*as_chat(row)) for row in rows)]
            differing = [pair for pair in zip(ours, theirs) if pair[0] != pair[1]]
            print(f"{name}: {len(rows) - len(differing)} of {len(rows)} have the same reply and length of prompt")
            print("".join(f"  {own}\n  {other}\n" for own, other in differing), end="")


if __name__ == "__main__":
    main()
