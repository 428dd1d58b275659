"""The gateway and the agents that call it. Their libraries are imported only if a run has them."""

import functools
import importlib.util
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from treadle.chat.conversation import Conversation
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config import Config
from treadle.config.rollout import EpisodeConfig, GatewayConfig
from treadle.config.tasks import Task
from treadle.errors import InputError
from treadle.model.loading import ModelSource
from treadle.protocols import Engine, Environment, Grader, Sessions
from treadle.records import Ids, Prompt, Service
from treadle.rollout.agents import AgentEnvironment, AgentPool
from treadle.system.sockets import host_and_port, listen
from treadle.system.threads import Background

KEY = "TREADLE_API_KEY"


@dataclass(frozen=True)
class GatewaySetup:
    """What the gateway needs, checked before any weights load. Its socket outlives a restart of the workers."""

    config: Config
    source: ModelSource
    codec: ChatTokenizer
    longest: int
    listener: socket.socket

    def start(
        self, engine: Engine, services: Callable[[], Sequence[Service]], background: Background, stack: ExitStack
    ) -> Sessions:
        from treadle.gateway.app import Gateway, Routes
        from treadle.gateway.completions import Completions

        config, source, settings = self.config, self.source, self.config.gateway
        completions = Completions(
            engine,
            self.codec,
            config.sampling,
            source.stop_ids,
            source.config.vocab_size,
            self.longest,
            constrains=config.rollout.engine == "builtin",
        )
        routes = Routes(completions, config.model, os.environ.get(KEY, ""), settings.max_requests, services)
        return stack.enter_context(
            closing(Gateway(routes, self.listener, f"{settings.url or self._url()}/v1", background))
        )

    def agents(
        self, task: Task, gateway: Sessions, grader: Grader, show: Callable[[Prompt, Ids], None], stack: ExitStack
    ) -> Environment:
        pool = stack.enter_context(closing(_pool(task, self.config.episode)))
        conversation = functools.partial(Conversation, self.codec, self.longest)
        return AgentEnvironment(pool, gateway, conversation, grader, self.config.episode, show)

    def _url(self) -> str:
        host, port = self.listener.getsockname()[:2]
        host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        return f"http://{host_and_port(host, port)}"


def check_gateway(
    config: Config, source: ModelSource, codec: ChatTokenizer, context: int | None, stack: ExitStack
) -> GatewaySetup:
    for name in ("fastapi", "uvicorn", "prometheus_client", *(("openai", "aiohttp") if config.entry_point else ())):
        if importlib.util.find_spec(name) is None:
            raise InputError(
                f"The gateway needs {name}, which is not installed. Install Treadle with its `agents` extra."
            )
    played = {task.code_key: task for task in config.tasks.values() if task.code_key}.values()
    if any(task.entry_point == "tools" for task in played) and "tool_calls" not in codec.format.fields:
        raise InputError("tools: it is not known how this model writes tool calls. Set gateway.tool_format.")
    listener = stack.enter_context(_listen(config.gateway))
    for task in played:
        with closing(Background()) as background, closing(_pool(task, config.episode)) as pool:
            background.run(pool.check())
    return GatewaySetup(
        config, source, codec, min(config.gateway.max_context, context or config.gateway.max_context), listener
    )


def _pool(task: Task, episode: EpisodeConfig) -> AgentPool:
    assert task.entry_point is not None
    return AgentPool(task.entry_point, task.code, episode)


def _listen(settings: GatewayConfig) -> socket.socket:
    if not settings.on_loopback and not os.environ.get(KEY):
        raise InputError(f"gateway.host is {settings.host}, which other machines can reach. Put a key in {KEY}.")
    address = (settings.host, settings.port or 0)
    try:
        return listen(*address, backlog=4096)
    except OSError as error:
        raise InputError(f"The gateway cannot listen on {address[0]}, port {address[1]}: {error.strerror}.") from None
