"""A server as an `Engine`. Requests that a pause cuts short go on afterwards, from the tokens that they have."""

import asyncio
import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.engines.sample import Detokenize, Sample, check_request
from treadle.engines.servers.api import ServerApi, Unreachable
from treadle.errors import Diverged, RunError
from treadle.records import FinishReason, Request, Scores, Turn

ABORT_SECONDS = 0.25  # An abort can overtake its request, so it is sent again until the request ends.
MAX_EMPTY_REPLIES = 3


@dataclass(eq=False)
class _OpenRequest:
    sample: Sample
    aborted: bool = False
    interrupt: asyncio.Event = field(default_factory=asyncio.Event)


class ServerEngine:
    def __init__(self, api: ServerApi, detokenize: Detokenize, routed_layers: Sequence[int] = ()) -> None:
        """It refuses every request until `serve`. `routed_layers` are the model's layers that have experts."""
        self._api = api
        self._detokenize = detokenize
        self._routed_layers = list(routed_layers)
        self._open: dict[str, _OpenRequest] = {}
        self._sent: set[_OpenRequest] = set()
        self._version: int | None = None  # While it admits requests.
        self._changed = asyncio.Condition()
        self._limit = 2 * api.launch.spec.section.max_running  # Enough that the server's own queue is never empty.
        self._tasks: set[asyncio.Task[Turn]] = set()
        self.passes = 0

    async def generate(self, request: Request) -> Turn:
        launch = self._api.launch
        check_request(
            request, self._version is not None, self._open, launch.source.config.vocab_size, launch.spec.longest
        )
        self._open[request.id] = entry = _OpenRequest(Sample(request))
        task = asyncio.create_task(self._complete(entry))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await self.abort(request.id)
            raise

    async def abort(self, request_id: str) -> None:
        if entry := self._open.get(request_id):
            entry.aborted = True
            entry.interrupt.set()
            await self._notify()

    async def flush(self) -> None:
        if self._version is not None and not self._open:  # A busy server refuses.
            await self._api.http.post(*self._api.control().flush)

    async def hold(self, drain: float = 0) -> None:
        """Stop admitting. What has not finished in `drain` seconds is set aside, with its tokens, until `serve`."""
        self._version = None
        async with self._changed:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait_for(lambda: not self._sent), drain)
        for entry in self._sent:
            entry.interrupt.set()
        async with self._changed:
            await self._changed.wait_for(lambda: not self._sent)

    async def serve(self, version: int) -> None:
        self._version = version
        await self._notify()

    async def score(self, turns: Sequence[Turn], top_k: int) -> Scores[NDArray[Any]]:
        """Log-probabilities of given turns, at a temperature of 1. It needs no `serve`. A server gives no entropy."""
        room = asyncio.Semaphore(self._limit)

        async def of(turn: Turn) -> list[Any]:
            async with room:
                return await self._api.score(turn.context, turn.ids, top_k) if turn.ids else []

        rows = [row for scored in await asyncio.gather(*map(of, turns)) for row in scored]
        logprob = np.array([own for own, _ in rows], np.float32)
        scores: Scores[NDArray[Any]] = Scores(logprob, np.full_like(logprob, np.nan))
        if not (top_k and rows):
            return scores
        top = np.array([top for _, top in rows])
        return replace(scores, at_ids=top[..., 1].astype(np.float32), ids=top[..., 0].astype(np.int64))

    async def _complete(self, entry: _OpenRequest) -> Turn:
        empty_replies = 0
        try:
            while True:
                async with self._changed:
                    await self._changed.wait_for(lambda: entry.aborted or self._has_room())
                version = self._version
                if entry.aborted or version is None:
                    return entry.sample.turn("abort")
                generated = await self._send(entry)
                if reason := self._take(entry.sample, generated, version):
                    return entry.sample.turn(reason)
                # SGLang also stops at end tokens of its own choosing, after which the request simply goes on.
                empty_replies += not (generated.ids or entry.interrupt.is_set())
                if empty_replies == MAX_EMPTY_REPLIES:
                    raise RunError(f"The server keeps ending a request with no tokens: {generated.finish_reason}.")
        finally:
            del self._open[entry.sample.request.id]

    def _has_room(self) -> bool:
        return self._version is not None and len(self._sent) < self._limit

    async def _send(self, entry: _OpenRequest) -> Turn:
        sample, name = entry.sample, secrets.token_hex(16)  # Of one length, since SGLang aborts by prefix.
        rest = replace(sample.request, context=sample.tokens, max_tokens=sample.request.max_tokens - len(sample.ids))
        entry.interrupt.clear()
        self._sent.add(entry)
        aborter = asyncio.create_task(self._abort_when_asked(entry, name))
        try:
            return await self._api.generate(name, rest)
        finally:
            aborter.cancel()
            self._sent.discard(entry)
            self.passes += 1
            await self._notify()

    async def _abort_when_asked(self, entry: _OpenRequest, name: str) -> None:
        await entry.interrupt.wait()
        with contextlib.suppress(Unreachable):  # The request itself will say so.
            while True:
                await self._api.abort(name)
                await asyncio.sleep(ABORT_SECONDS)

    def _take(self, sample: Sample, generated: Turn, version: int) -> FinishReason | None:
        """Add a reply's tokens to the sample. Our own stopping rule applies, which is the same for every engine."""
        if None in generated.logprobs or not all(-9999 < value <= 1e-3 for value in generated.logprobs):
            raise Diverged
        known = sample.length - 1 if sample.ids else 0
        reason = None
        for token, logprob in zip(generated.ids, generated.logprobs, strict=True):
            if reason := sample.add(token, logprob, version, self._detokenize):
                break
        sample.alternatives = [*sample.alternatives, *generated.alternatives][: len(sample.ids)]
        if (experts := generated.experts) is not None:
            layers = self._routed_layers if experts.shape[1] > len(self._routed_layers) else slice(None)
            sample.experts.append(experts[known : sample.length - 1][:, layers])
        return reason

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
