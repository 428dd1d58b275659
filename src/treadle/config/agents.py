"""The keys of episodes of several turns, and of the gateway that they go through."""

import ipaddress
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PositiveFloat, PositiveInt

from treadle.config.roles import Url
from treadle.config.section import KeyProblem, Section, Text

if TYPE_CHECKING:
    from treadle.config.schema import Config


def reference_to(code: str | Callable[..., Any]) -> str:
    """Its name as text, even when it is the function itself."""
    if isinstance(code, str):
        return code
    function = getattr(code, "func", code)  # A partial has no name of its own.
    return f"{function.__module__}:{getattr(function, '__name__', type(function).__name__)}"


Code = Annotated[Text | Callable[..., Any], PlainSerializer(reference_to, when_used="json")]


class EpisodeConfig(Section):
    turns: PositiveInt = 16
    """The most calls to the model in one episode."""
    tokens: PositiveInt | None = None
    """The most tokens sampled in one episode."""
    seconds: PositiveFloat = 300
    """The longest that an episode may take, not counting its waits for the model."""
    concurrency: PositiveInt = 256
    """The most episodes under way at once."""
    workers: PositiveInt = 2
    """Processes that share them."""
    on_failure: float | Literal["skip", "stop"] = "skip"
    """What an exception, a crash or a timeout means: that score, leaving the episode out, or stopping the run."""


class GatewayConfig(Section):
    host: Text = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key, in `TREADLE_API_KEY`."""
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """0 picks one. When it is set, a run serves its model even without an agent."""
    url: Url | None = None
    """The address that agents are told to call, if that is not the one listened on."""
    max_context: PositiveInt = 32768
    """The most tokens in a prompt and its completion, where the model's own limit is not lower."""
    max_requests: PositiveInt = 1024
    """Open requests beyond this many, other than those of episodes, get a 429."""
    tool_format: Literal["auto", "hermes", "qwen_xml", "llama3"] = "auto"
    """How the model writes a tool call. `auto` goes by its chat template."""

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def check_agents(config: "Config") -> None:
    if len(doors := [key for key in ("agent", "tools", "environment") if getattr(config, key)]) > 1:
        raise KeyProblem(doors[1], f"and {doors[0]} are both set, but an episode is played in one way. Keep one.")
    if not doors and (idle := config.episode.changed()):
        raise KeyProblem(f"episode.{idle[0]}", "has no effect without an `agent`, `tools` or an `environment`.")
    if not doors and config.gateway.port is None and (idle := config.gateway.changed()):
        raise KeyProblem(f"gateway.{idle[0]}", "has no effect, since no gateway starts. Set gateway.port.")
    if not config.algorithm.on_policy and (doors or config.gateway.port is not None or config.rollout.staleness):
        raise KeyProblem("algorithm.on_policy", "is 0, so there is no engine for an agent, a gateway or staleness.")
