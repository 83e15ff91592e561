"""The model that writes the rows: one of transformers', or one behind an OpenAI-compatible URL."""

import functools
import os
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from kgdist import files
from kgdist.cluster import stop
from kgdist.cluster.identity import identify
from kgdist.config import Config, DecodeConfig
from kgdist.credentials import MASK, is_url, revealed
from kgdist.errors import KgdistError, first_line
from kgdist.extras import require_extra
from kgdist.records import Conversation

if TYPE_CHECKING:
    from kgdist.decoding.search import Searcher

KEY_VARIABLE = "OPENAI_API_KEY"
_KEPT = "the teacher's replies are kept"
_AT_ONCE = 96  # prompts
_LOCAL_WORDS, _REMOTE_TOKENS = 45, 512  # of a reply
_TIMEOUT_SECONDS = 300
_OF_ONE_PROMPT = ("content_filter", "context_length_exceeded")

Note = Callable[[dict[str, str]], None]  # takes replies, by prompt, as they arrive


class Teacher(Protocol):
    @property
    def identity(self) -> str:
        """Work that one has begun is not continued by another."""

    def ask(self, prompts: Sequence[str], known: Container[str], note: Note) -> None:
        """Those that are not `known`. A reply loses a line that a limit has cut."""


def _whole(text: str, is_cut: bool) -> str:
    return (text.rpartition("\n")[0] if is_cut else text).strip()


class LocalTeacher:
    def __init__(self, config: Config) -> None:
        require_extra("pretrained", "--teacher", "transformers")
        self._name, self._device = config.paths.teacher, config.device
        self._search = DecodeConfig(method="greedy", max_length=_LOCAL_WORDS, max_tokens=config.decode.max_tokens)

    @functools.cached_property
    def identity(self) -> str:
        weights = sorted(Path(self._name).glob("*.safetensors"))
        return files.fingerprint(list(map(files.checksum, weights))) if weights else self._name

    @functools.cached_property
    def _searcher(self) -> "Searcher":
        from kgdist.cluster.device import claim_device
        from kgdist.decoding.search import Searcher
        from kgdist.models.export import load_untrained

        try:
            export = load_untrained(self._name, claim_device(identify(), self._device), may_decline=False)
        except KgdistError as error:
            raise KgdistError(str(error).replace("model.backbone", "--teacher", 1)) from None
        return Searcher(export.model, export.tokenizer, self._search)

    def ask(self, prompts: Sequence[str], known: Container[str], note: Note) -> None:
        """Batches are cut before the known prompts leave, so a continued job pads, and rounds, as an unbroken one."""
        ordered = sorted(prompts, key=len)
        for batch in (ordered[start : start + _AT_ONCE] for start in range(0, len(ordered), _AT_ONCE)):
            if not all(prompt in known for prompt in batch):
                stop.check(_KEPT)
                found = [own[0] for own in self._searcher.search([Conversation([prompt]) for prompt in batch])]
                note({prompt: _whole(one.text, self._searcher.is_at_limit(one)) for prompt, one in zip(batch, found)})


class RemoteTeacher:
    def __init__(self, config: Config) -> None:
        require_extra("pretrained", "a teacher at a URL", "openai")
        import openai

        self._url, self._config = config.paths.teacher, config.synthesize
        self._limit, self._key = config.decode.max_tokens or _REMOTE_TOKENS, os.environ.get(KEY_VARIABLE, "").strip()
        self._client = openai.OpenAI(
            base_url=revealed(self._url),
            api_key=self._key or "none",
            max_retries=self._config.retries,
            timeout=_TIMEOUT_SECONDS,
        )

    def _failure(self, error: Exception) -> KgdistError:
        cause = first_line(error).replace(self._key, MASK) if self._key else first_line(error)
        advice = f"; its key is read from {KEY_VARIABLE}" * (getattr(error, "status_code", 0) in (401, 403))
        return KgdistError(
            f"the teacher at {self._url} has failed ({cause[:300]}){advice}. Its replies so far are kept"
        )

    @functools.cached_property
    def identity(self) -> str:
        """The model's name, which stays when its server moves."""
        if self._config.model:
            return self._config.model
        try:
            names = [model.id for model in self._client.models.list()]
        except Exception as error:  # the client's, or whatever a reply of another API leads to
            raise self._failure(error) from None
        if len(names) != 1:
            raise KgdistError(f"{self._url} has {len(names)} models; name one with --set synthesize.model=NAME")
        return names[0]

    def _reply(self, prompt: str) -> str:
        import openai

        try:
            choice = self._client.chat.completions.create(
                model=self.identity,
                messages=[{"role": "user", "content": prompt}],
                temperature=0,
                max_completion_tokens=self._limit,
            ).choices[0]
        except openai.BadRequestError as error:
            if error.code not in _OF_ONE_PROMPT:
                raise
            return ""
        return _whole(choice.message.content or "", choice.finish_reason in ("length", "content_filter"))

    def ask(self, prompts: Sequence[str], known: Container[str], note: Note) -> None:
        """After a failure or a signal, the requests in flight are waited for, and no other is sent."""
        failures: list[Exception] = []

        def send(prompt: str) -> None:
            if failures or stop.requested():
                return
            try:
                reply = self._reply(prompt)
            except Exception as error:  # as above
                failures.append(error)
            else:
                note({prompt: reply})

        with ThreadPoolExecutor(self._config.requests) as pool:
            list(pool.map(send, [prompt for prompt in prompts if prompt not in known]))
        stop.check(_KEPT)
        if failures:
            raise self._failure(failures[0])


def teacher_of(config: Config) -> Teacher:
    return (RemoteTeacher if is_url(config.paths.teacher) else LocalTeacher)(config)
