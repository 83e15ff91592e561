"""The HTTP server: Starlette on uvicorn. It needs the extra `serve`."""

import asyncio
import hmac
import ipaddress
import queue
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from kgdist.config import ServeConfig
from kgdist.errors import KgdistError
from kgdist.records import Conversation, Reply
from kgdist.serving.completions import ChatRequest, Completion
from kgdist.serving.connection import Connection
from kgdist.serving.responder import Responder
from kgdist.serving.watcher import Watcher
from kgdist.serving.worker import Worker

KEY_VARIABLE = "KGDIST_API_KEY"
_SECONDS_FOR_A_BODY = 30
LARGE_FROM = 4_000  # bytes to encode
_SECONDS_FOR_A_THREAD = 1e-4
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}

T = TypeVar("T")
Endpoint = Callable[[Request], Awaitable[Response]]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _names_loopback(url: str) -> bool:
    try:
        return _is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def _is_large(row: Conversation) -> bool:
    """The last turn and each fact may go through an encoder. Earlier turns are only linked, which is far less work."""
    *earlier, last = (len(turn.encode()) for turn in row.context)
    given = sum(40 + len(text.encode()) for text in (*(row.facts or ()), *(row.entities or ())))
    return sum(earlier) / 8 + last + given > LARGE_FROM


def listen(config: ServeConfig, key: str) -> socket.socket:
    if not (key or _is_loopback(config.host)):
        raise KgdistError(f"--host {config.host} lets other machines in, so it needs a key: set {KEY_VARIABLE}")
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        listener = socket.create_server((config.host, config.port), family=family, backlog=2048)
    except OSError as error:
        raise KgdistError(f"cannot listen on {config.host}, port {config.port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply would wait 40 ms behind its headers
    return listener


def _json(value: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def _error(_: Request, error: Exception) -> Response:
    """What a fault of kgdist's says goes to the log, and not to the client."""
    if isinstance(error, KgdistError):
        error = HTTPException(400, str(error))
    elif not isinstance(error, HTTPException):
        error = HTTPException(500, "the server has failed on this request; its log has the cause")
    kind = _ERROR_TYPES.get(error.status_code, "invalid_request_error")
    body = {"error": {"message": error.detail, "type": kind, "param": None, "code": None}}
    return _json(body, error.status_code, error.headers)


class Server:
    def __init__(self, responder: Responder, watcher: Watcher, name: str, key: str) -> None:
        self._responder, self._config = responder, responder.config.serve
        # The second takes the large requests, so that the others never wait for one.
        self._workers = [Worker(responder, self._config.max_queue, self._config.max_batch) for _ in range(2)]
        self._watcher, self._key = watcher, key
        self._model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "kgdist"}

    def _guarded(self, endpoint: Endpoint) -> Endpoint:
        async def guarded(request: Request) -> Response:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if self._key and not (
                scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), self._key.encode())
            ):
                raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})
            # A web page can point a name of its own at 127.0.0.1, and would then read the facts.
            if not (self._key or _names_loopback(f"//{request.headers.get('host', 'localhost')}")):
                raise HTTPException(403, f"without {KEY_VARIABLE}, the server answers only under a loopback name")
            if not (self._key or all(map(_names_loopback, request.headers.getlist("origin")))):
                raise HTTPException(403, f"without {KEY_VARIABLE}, the server answers no page of another Origin")
            return await endpoint(request)

        return guarded

    async def _body(self, request: Request) -> bytes:
        limit, body = self._config.max_body_bytes, bytearray()
        too_large = HTTPException(413, f"the request is larger than {limit:,} bytes (serve.max_body_bytes)")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"the request did not arrive within {_SECONDS_FOR_A_BODY} seconds") from None
        return bytes(body)

    async def _reply(self, request: Request, row: Conversation) -> Reply:
        """Once its body is read, all that can come of a request is the news that its client has left."""
        try:
            reply = asyncio.wrap_future(self._workers[_is_large(row)].submit(row))
        except queue.Full:
            message = f"{self._config.max_queue} requests are waiting already (serve.max_queue); try again shortly"
            raise HTTPException(429, message, {"Retry-After": "1"}) from None
        left = asyncio.ensure_future(request.receive())
        await asyncio.wait((reply, left), return_when=asyncio.FIRST_COMPLETED)
        left.cancel()
        if reply.cancel():
            raise HTTPException(408, "the client has left")
        return reply.result()

    async def _complete(self, request: Request) -> Response:
        body = await self._body(request)

        async def run(work: Callable[..., T], *arguments: Any) -> T:
            """Reading and counting a large request would hold this thread up, and all clients with it."""
            return await asyncio.to_thread(work, *arguments) if len(body) > 8 * LARGE_FROM else work(*arguments)

        asked = await run(ChatRequest.of, body)
        reply = await self._reply(request, asked.conversation())
        completion = await run(Completion, asked, reply, str(self._model["id"]), self._responder)
        return (
            Response(completion.events(), media_type="text/event-stream") if asked.stream else _json(completion.whole())
        )

    async def _models(self, request: Request) -> Response:
        if (name := request.path_params.get("name")) not in (None, self._model["id"]):
            raise HTTPException(404, f"there is no such model; this server has {self._model['id']}")
        return _json(self._model if name else {"object": "list", "data": [self._model]})

    async def _health(self, _: Request) -> Response:
        """Anyone may ask, so it quotes nothing from the facts."""
        alive, watcher = all(worker.is_alive for worker in self._workers), self._watcher
        state = {"status": "ok" if alive else "failed", "waiting": sum(worker.waiting for worker in self._workers)}
        return _json(
            state | {"facts": "stale" if watcher.problem else "current", "reloads": watcher.reloads},
            200 if alive else 503,
        )

    def run(self, listener: socket.socket) -> None:
        """Until a signal, after which the requests in hand are still answered."""
        routes = [
            Route("/v1/chat/completions", self._guarded(self._complete), methods=["POST"]),
            Route("/v1/models", self._guarded(self._models)),
            Route("/v1/models/{name}", self._guarded(self._models)),
            Route("/health", self._health),
        ]
        app = Starlette(
            routes=routes, exception_handlers=dict.fromkeys((HTTPException, KgdistError, Exception), _error)
        )
        # A search gives Python's lock up for each tensor operation. Beside a thread that indexes facts, or links a long
        # history, it would wait 5 ms each time to get it back.
        sys.setswitchinterval(_SECONDS_FOR_A_THREAD)
        config = uvicorn.Config(app, http=Connection, ws="none", log_level="warning", timeout_graceful_shutdown=60)
        uvicorn.Server(config).run([listener])
