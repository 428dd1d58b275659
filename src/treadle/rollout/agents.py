"""An episode that an agent plays: a session at the gateway, a worker to run it, and what its result counts as.

A worker plays many episodes at once. If it dies or stops answering, nobody can tell whose fault that was, so each of
its episodes is played again in a process of its own.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from treadle.chat.conversation import Conversation, Session
from treadle.config.rollout import CodeConfig, EpisodeConfig
from treadle.data.layouts import template_arguments
from treadle.errors import InputError, RunError
from treadle.protocols import Grader, Sessions
from treadle.records import Episode, Ids, Played, Prompt, Request
from treadle.system.pool import CallFailed, ProcessError, ProcessLost, ProcessPool, WorkerProcess

log = logging.getLogger(__name__)

CANCEL_SECONDS = 3  # For an episode that is told to end, before its whole process counts as stuck.
ALONE_AT_ONCE = 4
Result = Played | str  # Or what went wrong.


class AgentPool(ProcessPool):
    def __init__(self, entry_point: str, code: Any, config: EpisodeConfig) -> None:
        listed = code if entry_point == "tools" else [code]
        named = [(it.name, it.args) if isinstance(it, CodeConfig) else (it, {}) for it in listed]
        arguments = (entry_point, named, config.history)
        super().__init__(entry_point, "treadle.rollout.entry_points", arguments, config.workers)
        self._alone = asyncio.Semaphore(ALONE_AT_ONCE)

    async def check(self) -> None:
        async with self.loaded_worker(alone=False):
            pass

    @contextlib.asynccontextmanager
    async def loaded_worker(self, alone: bool) -> AsyncIterator[WorkerProcess]:
        async with self._alone if alone else contextlib.nullcontext():
            with self.worker(new=alone) as worker:
                if alone:
                    worker.retired = True
                try:
                    await asyncio.wrap_future(worker.loaded)
                except ProcessError as error:
                    raise InputError(f"{self.name}: {error}") from None
                yield worker


@dataclass
class AgentEnvironment:
    pool: AgentPool
    gateway: Sessions
    conversation: Callable[[Mapping[str, Any]], Conversation]  # Given a row's arguments for the chat template.
    grader: Grader
    config: EpisodeConfig
    show: Callable[[Prompt, Ids], None]  # Told what the model read first in each episode.

    def __post_init__(self) -> None:
        self._room = asyncio.Semaphore(self.config.concurrency)
        self._warned = False
        self._faulty_tools: set[str] = set()

    async def __call__(self, prompt: Prompt, template: Request) -> Episode:
        async with self._room:
            session, result = await self._attempt(prompt, template, alone=False)
        if isinstance(result, Played) and len(result.turn_rewards) not in (0, len(session.turns)):
            result = f"It gave {len(result.turn_rewards)} turn_rewards, but the model had {len(session.turns)} turns."
        episode = _episode(session, Played({}) if isinstance(result, str) else result)
        if episode.turns:
            self.show(prompt, episode.turns[0].context)
        if isinstance(result, str):
            self._report(prompt, result)
            policy = self.config.on_failure
            reward = None if isinstance(policy, str) else policy
            return replace(episode, reward=reward, scores={"agent": reward}, failures={"agent": result})
        for tool, traceback in result.tracebacks.items():
            if tool not in self._faulty_tools:
                self._faulty_tools.add(tool)
                event = f"The tool `{tool}` raised on {prompt.file}:{prompt.line}, and the model was told"
                log.warning(f"{event}. More are only counted, in tool_errors.\n{traceback}")
        return await self.grader(prompt, episode)

    async def _attempt(self, prompt: Prompt, template: Request, alone: bool) -> tuple[Session, Result]:
        try:
            async with self.pool.loaded_worker(alone) as worker:
                session = Session(self.conversation(template_arguments(dict(prompt.row))[1]), template, self.config)
                with self.gateway.episode(session) as key:
                    call = worker.call(prompt.row, prompt.messages, self.gateway.url, key)
                    result = await self._result(worker, call, session)
        except ProcessLost as lost:
            if not alone:
                return await self._attempt(prompt, template, alone=True)
            result = str(lost)
        if session.broken:
            raise session.broken
        return session, result

    async def _result(self, worker: WorkerProcess, call: Future[Any], session: Session) -> Result:
        limit = self.config.seconds
        reply = asyncio.wrap_future(call)
        late = ""
        try:
            while not reply.done() and session.seconds < limit:  # The session's clock stops while the model works.
                await asyncio.wait([reply], timeout=max(limit - session.seconds, 0.1))
            if not reply.done():
                late = f"It did not end within the {limit:g} seconds of episode.seconds."
                worker.cancel(call)
                await asyncio.wait([reply], timeout=CANCEL_SECONDS)
            if not reply.done():
                await asyncio.to_thread(worker.close, ProcessLost(late))
            played = await reply
            return late or played
        except CallFailed as error:
            return f"{late}\n{error}".lstrip()
        finally:
            reply.cancel()  # If we were cancelled, asyncio would log the call's error as never retrieved.

    def _report(self, prompt: Prompt, failure: str) -> None:
        event = f"An episode failed on {prompt.file}:{prompt.line}"
        policy = self.config.on_failure
        if policy == "stop":
            raise RunError(f"{event}, and episode.on_failure is stop.\n{failure}")
        if not self._warned:
            self._warned = True
            log.warning(f"{event} (episode.on_failure: {policy}). More failures are only counted.\n{failure}")


def _episode(session: Session, played: Played) -> Episode:
    turns = tuple(turn for _, turn in sorted(session.turns.items()))
    replies = [reply for _, reply in sorted(session.replies.items())]
    counts = {
        "tool_calls": sum(len(reply.calls) for reply in replies),
        "tool_errors": played.tool_errors,
        "malformed_calls": sum(reply.malformed for reply in replies) + played.wrong_calls,
        "episode_limit": int(session.limited),
    }
    answered = not (replies and (replies[-1].calls or replies[-1].malformed))
    history = session.histories[max(session.histories)] if session.histories else ()
    return Episode(
        turns,
        played.scores.get("agent"),
        played.scores,
        counts=counts,
        answered=answered,
        history=history,
        turn_rewards=tuple(played.turn_rewards),
        metrics=played.metrics,
        info=played.info,
    )
