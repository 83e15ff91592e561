"""OpenAI's chat completions: what a request asks, and a reply in the form that its clients expect."""

import re
import time
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from kgdist.data.tokenizer import Tokenizer
from kgdist.errors import KgdistError
from kgdist.inputs import json_rows
from kgdist.records import MAX_TURNS, Conversation, Reply

_Limit = Annotated[int, Meta(ge=1)] | None
_Names = Annotated[list[str], Meta(max_length=1_000)] | None


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None

    @property
    def text(self) -> str:
        return " ".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Format(msgspec.Struct):
    type: Literal["text"]


class ChatRequest(msgspec.Struct):
    """Other fields, such as `model` and `temperature`, are accepted and have no effect."""

    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_TURNS)]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None
    stop: str | Annotated[list[str], Meta(max_length=4)] | None = None
    n: _Limit = None
    response_format: _Format | None = None
    entities: _Names = None  # these two are kgdist's own
    facts: _Names = None

    @staticmethod
    def of(body: bytes) -> "ChatRequest":
        try:
            document = json_rows.parse(body.decode(), "the request", "expected an object with `messages`")
        except UnicodeDecodeError:
            raise KgdistError("the request is not UTF-8") from None
        request: ChatRequest = json_rows.converted(document, ChatRequest, "the request")
        if request.n not in (None, 1):
            raise KgdistError("n must be 1: the server gives one reply")
        if not request.turns or request.turns[-1].role != "user" or not request.turns[-1].text.strip():
            raise KgdistError("messages must end with one from the user that has text")
        return request

    @property
    def turns(self) -> list[_Message]:
        return [message for message in self.messages if message.role in ("user", "assistant")]

    def conversation(self) -> Conversation:
        return Conversation([turn.text for turn in self.turns], entities=self.entities, facts=self.facts)


class Completion:
    def __init__(self, request: ChatRequest, reply: Reply, model: str, tokenizer: Tokenizer) -> None:
        self._request, self._text, self._reason = request, reply.reply, "stop"
        for stop in filter(None, [request.stop] if isinstance(request.stop, str) else request.stop or ()):
            self._text = self._text.partition(stop)[0]
        said, limit = tokenizer.encode(self._text), request.max_completion_tokens or request.max_tokens
        if limit and len(said) > limit:
            said, self._text, self._reason = said[:limit], tokenizer.decode(said[:limit]), "length"
        turns = sum(len(tokenizer.encode(turn)) for turn in reply.context)
        read = min(turns, tokenizer.config.max_source_tokens) + sum(len(tokenizer.encode(fact)) for fact in reply.facts)
        self._usage = {"prompt_tokens": read, "completion_tokens": len(said), "total_tokens": read + len(said)}
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._grounds = {"facts": reply.facts, "entities": reply.entities, "declined": reply.declined}

    def whole(self) -> dict[str, Any]:
        choice = {"index": 0, "message": {"role": "assistant", "content": self._text}, "finish_reason": self._reason}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": self._usage} | self._grounds

    def _chunks(self) -> Iterator[dict[str, Any]]:
        def choice(delta: dict[str, str], reason: str | None = None) -> dict[str, Any]:
            return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

        yield choice({"role": "assistant", "content": ""}) | self._grounds
        yield from (choice({"content": word}) for word in re.findall(r"\s*\S+|\s+", self._text))
        yield choice({}, self._reason) | self._grounds
        if self._request.stream_options and self._request.stream_options.include_usage:
            yield {"choices": [], "usage": self._usage}

    def events(self) -> bytes:
        """All at once: a beam search knows no word of its reply until it has ended."""
        chunks = (msgspec.json.encode(self._head | {"object": "chat.completion.chunk"} | own) for own in self._chunks())
        return b"".join(b"data: %s\n\n" % data for data in (*chunks, b"[DONE]"))
