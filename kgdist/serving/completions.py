"""OpenAI's chat completions: what a request asks, and a reply in the form that its clients expect."""

import itertools
import re
import time
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from kgdist.errors import KgdistError
from kgdist.inputs import json_rows
from kgdist.records import MAX_TURNS, Conversation, Reply, Role, unusual
from kgdist.serving.responder import Responder

MAX_TURN_CHARACTERS, MAX_CONTEXT_CHARACTERS = 20_000, 200_000
MAX_FACTS, MAX_FACT_CHARACTERS = 1_000, 200_000  # of a request's own

_Limit = Annotated[int, Meta(ge=1)] | None
_Names = Annotated[list[str], Meta(max_length=MAX_FACTS)] | None


class _Text(msgspec.Struct, tag="text"):
    text: str


class _Refusal(msgspec.Struct, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Text | _Refusal] | None = None
    refusal: str | None = None

    @property
    def text(self) -> str:
        said = " ".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        return said or self.refusal or ""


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
        return request

    def _turns(self) -> list[tuple[Role, str]]:
        """The user's and the assistant's. What the assistant says between its calls of tools is one turn."""
        spoken = [message for message in self.messages if message.role in ("user", "assistant")]
        while self.messages[-1].role in ("tool", "function") and spoken and spoken[-1].role == "assistant":
            spoken.pop()  # it is still to answer
        if not spoken or spoken[-1].role != "user" or not spoken[-1].text.strip():
            raise KgdistError("messages must end with one from the user that has text")
        turns: list[tuple[Role, str]] = []
        for role, messages in itertools.groupby(spoken, lambda message: message.role):
            texts = [text for message in messages if (text := message.text).strip()]
            turns += [("user", text) for text in texts] if role == "user" else [("assistant", " ".join(texts))]
        return turns

    def conversation(self) -> Conversation:
        roles, turns = map(list, zip(*self._turns()))
        instructions = (message.text.strip() for message in self.messages if message.role in ("system", "developer"))
        system = "\n\n".join(filter(None, instructions))
        for what, texts, limit in (
            ("a turn has", [max(turns, key=len)], MAX_TURN_CHARACTERS),
            ("the turns have", [system, *turns], MAX_CONTEXT_CHARACTERS),
            ("facts and entities have", [*(self.facts or ()), *(self.entities or ())], MAX_FACT_CHARACTERS),
        ):
            if (size := sum(map(len, texts))) > limit:
                raise KgdistError(f"{what} {size:,} characters; the limit is {limit:,}")
        return Conversation(
            turns, entities=self.entities, facts=self.facts, system=system or None, roles=unusual(roles)
        )


class Completion:
    def __init__(self, request: ChatRequest, reply: Reply, model: str, responder: Responder) -> None:
        self._request, limit = request, request.max_completion_tokens or request.max_tokens
        self._text = responder.first_tokens(reply.reply, limit) if limit else reply.reply
        self._reason = "length" if reply.cut_short or self._text != reply.reply else "stop"
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or ()
        if places := [self._text.index(stop) for stop in stops if stop and stop in self._text]:
            self._text, self._reason = self._text[: min(places)], "stop"
        read, said = responder.prompt_tokens(reply), responder.count_tokens(self._text)
        self._usage = {"prompt_tokens": read, "completion_tokens": said, "total_tokens": read + said}
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._grounds: dict[str, Any] = {"facts": reply.facts, "entities": reply.entities, "declined": reply.declined}
        self._grounds["citations"] = reply.citations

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
