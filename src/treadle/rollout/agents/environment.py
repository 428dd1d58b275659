"""An episode that an agent plays: a session at the gateway, a worker to run it, and what its result counts as."""

import asyncio
import logging
from collections.abc import Callable

from treadle.chat.conversation import Conversation, Session
from treadle.config.rollout import EpisodeConfig
from treadle.errors import RunError
from treadle.protocols import Grader, Sessions
from treadle.records import Episode, Prompt, Request
from treadle.rollout.agents.pool import AgentPool, Lost, Result

log = logging.getLogger(__name__)


class AgentEnvironment:
    def __init__(
        self,
        pool: AgentPool,
        gateway: Sessions,
        conversation: Callable[[], Conversation],
        grader: Grader,
        config: EpisodeConfig,
    ) -> None:
        self._pool = pool
        self._gateway = gateway
        self._conversation = conversation
        self._grader = grader
        self._config = config
        self._room = asyncio.Semaphore(config.concurrency)
        self._warned = False

    async def __call__(self, prompt: Prompt, template: Request) -> Episode:
        async with self._room:
            session, (scores, failure) = await self._attempt(prompt, template, alone=False)
        turns = tuple(turn for _, turn in sorted(session.turns.items()))
        if failure:
            self._report(prompt, failure)
            reward = None if isinstance(policy := self._config.on_failure, str) else policy
            return Episode(turns, reward, {"agent": reward}, {"agent": failure})
        return await self._grader(prompt, Episode(turns, scores["agent"], scores))

    async def _attempt(self, prompt: Prompt, template: Request, alone: bool) -> tuple[Session, Result]:
        limit = self._config.seconds
        try:
            async with self._pool.worker(alone) as worker:
                session = Session(self._conversation(), template, self._config)
                with self._gateway.episode(session) as key:
                    episode = (prompt.row, prompt.messages, self._gateway.url, key)
                    result = await worker.play(episode, lambda: limit - session.seconds, limit)
        except Lost as lost:
            if not alone:
                return await self._attempt(prompt, template, alone=True)
            result = {}, str(lost)
        if session.broken:
            raise session.broken
        return session, result

    def _report(self, prompt: Prompt, failure: str) -> None:
        event, policy = f"An episode failed on {prompt.file}:{prompt.line}", self._config.on_failure
        if policy == "stop":
            raise RunError(f"{event}, and episode.on_failure is stop.\n{failure}")
        if not self._warned:
            self._warned = True
            log.warning(f"{event} (episode.on_failure: {policy}). More failures are only counted.\n{failure}")
