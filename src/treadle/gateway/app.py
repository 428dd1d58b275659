"""The gateway's routes, their authentication and limits, and the server on the run's event loop."""

import asyncio
import contextlib
import hmac
import secrets
import socket
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, TypeVar

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from treadle.chat.conversation import ContextTooLong, LimitReached, Session
from treadle.errors import InputError, RunError, summary
from treadle.gateway.bodies import RequestBody
from treadle.gateway.builders import ResponseBuilder
from treadle.gateway.chat_api import ChatBody, ChoicesBuilder, TextBody
from treadle.gateway.completions import Choice, ChoiceProgress, Completions
from treadle.gateway.messages_api import CountBody, MessagesBody, MessagesBuilder
from treadle.gateway.refusals import Refusal
from treadle.gateway.responses_api import ResponsesBody, ResponsesBuilder
from treadle.protocols import EPISODES_ONLY
from treadle.records import Service
from treadle.system.threads import Background

MAX_BODY = 16 << 20
MAX_WAITING = 64 << 20  # Bytes of bodies that are not parsed yet, past which a large one is refused.
LARGE_BODY = 64 << 10
EPISODE_KEY = "episode-"  # How every episode's key starts.
APIS: dict[str, tuple[type[RequestBody], type[ResponseBuilder[Any]]]] = {
    "/v1/chat/completions": (ChatBody, ChoicesBuilder),
    "/v1/completions": (TextBody, ChoicesBuilder),
    "/v1/responses": (ResponsesBody, ResponsesBuilder),
    "/v1/messages": (MessagesBody, MessagesBuilder),
}
COUNTERS: dict[str, type[RequestBody]] = {
    "/v1/responses/input_tokens": ResponsesBody,
    "/v1/messages/count_tokens": CountBody,
}
Parsed = TypeVar("Parsed")


@dataclass
class Routes:
    completions: Completions
    model: str
    key: str = field(repr=False)
    max_requests: int
    services: Callable[[], Sequence[Service]]

    def __post_init__(self) -> None:
        self.sessions: dict[str, Session] = {}
        self._open: dict[asyncio.Task[None], Session | None] = {}
        self._statuses: Counter[int] = Counter()
        self._waiting = 0
        # Parsing, templating and tokenising stay off the event loop, and a large body holds up no small one.
        self._small, self._large = (ThreadPoolExecutor(1, "treadle-gateway") for _ in range(2))
        self.app = app = FastAPI(openapi_url=None)
        for root in ("", EPISODES_ONLY):
            for path, (schema, builder) in APIS.items():
                app.add_route(root + path, partial(self._complete, schema, builder), ["POST"])
            for path, schema in COUNTERS.items():
                app.add_route(root + path, partial(self._count, schema), ["POST"])
            app.add_route(root + "/v1/models", self._models)
            app.add_route(root + "/v1/models/{name:path}", self._models)
        for kind in (HTTPException, InputError, RunError, ValidationError, ClientDisconnect):
            app.add_exception_handler(kind, self._refuse)
        app.add_route("/v1/services", self._list_services)
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._metrics)

    def end(self, key: str) -> None:
        """An episode's key stops working, and its calls that are still open are aborted."""
        session = self.sessions.pop(key)
        for task, owner in self._open.items():
            if owner is session:
                task.cancel()

    def close(self) -> None:
        for thread in (self._small, self._large):
            thread.shutdown(wait=False, cancel_futures=True)

    async def _complete(
        self, schema: type[RequestBody], builder: type[ResponseBuilder[Any]], request: Request
    ) -> Response:
        session = self._admit(request)

        def plan(raw: bytes) -> tuple[ResponseBuilder[Any], list[Choice]]:
            body = schema.parse(raw)
            asked = body.request()
            choices = self.completions.plan(asked, session)
            return builder(body, asked, self.model, self.completions.codec, bool(session)), choices

        with _noting_limits(session):
            return await self._respond(request, session, *await self._read(request, session, plan))

    async def _count(self, schema: type[RequestBody], request: Request) -> Response:
        session = self._admit(request)
        count = await self._read(
            request, session, lambda raw: self.completions.count(schema.parse(raw).request(), session)
        )
        self._statuses[200] += 1
        kind = {"object": "response.input_tokens"} if schema is ResponsesBody else {}
        return JSONResponse({**kind, "input_tokens": count})

    async def _read(self, request: Request, session: Session | None, parse: Callable[[bytes], Parsed]) -> Parsed:
        chunks: list[bytes] = []

        def work() -> Parsed:
            try:
                return parse(b"".join(chunks))
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They hold the parsed body until a garbage collection.
                raise

        size, incoming = 0, _chunks(request)
        try:
            async for chunk in incoming:
                chunks.append(chunk)
                size += len(chunk)
                self._waiting += len(chunk)
                if session is None and size > LARGE_BODY and self._waiting > MAX_WAITING:
                    break
            else:
                return await asyncio.wrap_future((self._large if size > LARGE_BODY else self._small).submit(work))
        finally:
            self._waiting -= size
            chunks.clear()
        async for _ in incoming:  # A client that is still sending would never see the refusal.
            pass
        raise _busy()

    async def _respond(
        self, request: Request, session: Session | None, builder: ResponseBuilder[Any], choices: list[Choice]
    ) -> Response:
        self._admit(request)  # Again, since its episode may have ended meanwhile.
        if session is None and sum(owner is None for owner in self._open.values()) >= self.max_requests:
            raise _busy()
        stream = builder.body.stream
        updates: asyncio.Queue[ChoiceProgress | None] = asyncio.Queue()
        task = asyncio.create_task(self.completions.run(choices, session, updates.put_nowait, stream))
        watcher = asyncio.create_task(_cancel_on_disconnect(request, task))
        self._open[task] = session

        def ended(_: object) -> None:
            del self._open[task]
            watcher.cancel()
            updates.put_nowait(None)

        task.add_done_callback(ended)
        received = await _drain(updates, first_only=stream)  # So that an early error still has its status.
        if not received:
            if task.cancelled():
                raise HTTPException(499, "The request was abandoned.")
            raise task.exception() or RunError()
        self._statuses[200] += 1
        if stream:
            return StreamingResponse(_events(received, updates, task, builder), media_type="text/event-stream")
        return JSONResponse(builder.whole(received))

    def _admit(self, request: Request) -> Session | None:
        """OpenAI's clients send a key in one header, and Anthropic's in either."""
        keys = [request.headers.get("x-api-key", ""), request.headers.get("authorization", "").partition(" ")[2]]
        for key in keys:
            if key in self.sessions:
                return self.sessions[key]
            if key.startswith(EPISODE_KEY):
                raise HTTPException(401, "This key's episode has ended.")
        if request.scope["path"].startswith(EPISODES_ONLY):
            raise HTTPException(
                401,
                "This client found Treadle's gateway in the episode's environment, but has a key of its own. "
                "Leave the key out to call the policy, or give it a base_url to call another model.",
            )
        if self.key and not any(hmac.compare_digest(key.encode(), self.key.encode()) for key in keys):
            raise HTTPException(401, "The API key is missing or wrong.")
        return None

    async def _refuse(self, request: Request, error: Exception) -> Response:
        refusal = Refusal.of(error)
        self._statuses[refusal.status] += 1
        shaped = refusal.for_anthropic() if _speaks_anthropic(request) else refusal.for_openai()
        return JSONResponse(shaped, refusal.status, getattr(error, "headers", None))

    async def _models(self, request: Request) -> Response:
        self._admit(request)
        if _speaks_anthropic(request):
            model = {"id": self.model, "type": "model", "display_name": self.model}
            model |= {"created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
            listed = {"data": [model], "has_more": False, "first_id": self.model, "last_id": self.model}
            return JSONResponse(model if request.path_params else listed)
        card = {"id": self.model, "object": "model", "created": 0, "owned_by": "treadle"}
        return JSONResponse(card if request.path_params else {"object": "list", "data": [card]})

    async def _list_services(self, request: Request) -> Response:
        self._admit(request)
        return JSONResponse({"object": "list", "data": [asdict(service) for service in self.services()]})

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        self._admit(request)
        return Response(generate_latest(self), media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        """The metrics, as a Prometheus collector."""
        counts, replicas = self.completions.counts, self.services()
        yield GaugeMetricFamily("treadle_requests_open", "Requests under way.", len(self._open))
        yield GaugeMetricFamily("treadle_episodes_open", "Episodes under way.", len(self.sessions))
        labelled: list[tuple[str, str, Mapping[Any, int]]] = [
            ("requests_total", "status", self._statuses),
            ("tokens_total", "kind", {kind: counts[kind] for kind in ("prompt", "completion")}),
            ("replica_up", "replica", {it.name: it.state == "up" for it in replicas}),
            ("replica_load", "replica", {it.name: it.load for it in replicas}),
            ("replica_version", "replica", {it.name: it.version for it in replicas if it.version is not None}),
        ]
        for name, label, values in labelled:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"treadle_{name}", f"By {label}.", labels=[label])
            for key, value in values.items():
                family.add_metric([str(key)], value)
            yield family


async def _chunks(request: Request) -> AsyncIterator[bytes]:
    too_large = HTTPException(413, f"The body is larger than the limit of {MAX_BODY >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > MAX_BODY:
            raise too_large
        yield chunk


def _speaks_anthropic(request: Request) -> bool:
    return "/v1/messages" in request.scope["path"] or "anthropic-version" in request.headers


def _busy() -> HTTPException:
    return HTTPException(429, "Too many requests are open. Try again soon.", {"Retry-After": "1"})


@contextlib.contextmanager
def _noting_limits(session: Session | None) -> Iterator[None]:
    try:
        yield
    except (LimitReached, ContextTooLong):
        if session:
            session.limited = True
        raise


async def _cancel_on_disconnect(request: Request, task: asyncio.Task[None]) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    task.cancel()


async def _drain(updates: asyncio.Queue[ChoiceProgress | None], first_only: bool) -> list[ChoiceProgress]:
    received: list[ChoiceProgress] = []
    while not (received and first_only) and (progress := await updates.get()):
        received.append(progress)
    return received


async def _events(
    received: list[ChoiceProgress],
    updates: asyncio.Queue[ChoiceProgress | None],
    task: asyncio.Task[None],
    builder: ResponseBuilder[Any],
) -> AsyncIterator[str]:
    try:
        while received:
            yield "".join(map(builder.encoded, builder.events(received[0])))
            received = await _drain(updates, first_only=True)
        failure = None
        if task.cancelled() or task.exception():
            cause = "The request was abandoned." if task.cancelled() else summary(task.exception() or RunError())
            failure = Refusal(500, cause)
        yield builder.ending(failure)
    finally:
        task.cancel()


CLOSE_SECONDS = 2


class Gateway:
    def __init__(self, routes: Routes, listener: socket.socket, url: str, background: Background) -> None:
        """Clients that connect before it is running wait in the socket's queue."""
        self.url = url
        self._routes = routes
        # Longer than any client keeps a connection idle, so that none is closed just as it is used again.
        options = uvicorn.Config(
            routes.app, log_config=None, access_log=False, lifespan="off", timeout_keep_alive=120, ws="none"
        )
        options.timeout_graceful_shutdown = CLOSE_SECONDS
        self._server = uvicorn.Server(options)
        self._serving = background.start(self._server.serve([listener.dup()]))

    @contextlib.contextmanager
    def episode(self, session: Session) -> Iterator[str]:
        """An API key whose calls are recorded in this session, until the block ends. Call it on the event loop."""
        key = EPISODE_KEY + secrets.token_urlsafe(24)
        self._routes.sessions[key] = session
        try:
            yield key
        finally:
            self._routes.end(key)

    def close(self) -> None:
        self._server.should_exit = True
        with contextlib.suppress(TimeoutError, asyncio.CancelledError):
            self._serving.result(2 * CLOSE_SECONDS)
        self._routes.close()
