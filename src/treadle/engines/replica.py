"""The built-in engine in a worker's process, with its own copy of the weights."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from treadle.chat.codec import verbatim
from treadle.cluster.host import compute_thread
from treadle.config import Config
from treadle.devices.accelerator import pick_dtype, prepare_device, release_device_memory
from treadle.devices.offload import Offload
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.engines.exchange import Ended, Exchange
from treadle.errors import RunError
from treadle.model.loading import load_policy
from treadle.model.names import checkpoint_parts, stored_tensors
from treadle.model.source import find_model
from treadle.records import Request
from treadle.weights.ends import Receiving


class Replica(Receiving):
    def __init__(self, config: Config, longest: int, synced: bool = True) -> None:
        """Unless it is `synced`, the weights that it loads are version 0."""
        self.verified = None if synced else 0
        source, self.device = find_model(config.model, config.trust_remote_code), prepare_device()
        self.policy = load_policy(source, pick_dtype(config.precision, self.device), self.device)
        detokenize = functools.partial(verbatim, source.tokenizer)
        # It serves nothing until the first sync, since the checkpoint need not be what the trainer holds.
        experts = config.algorithm.router_replay == "r3"
        self.engine = BuiltinEngine(self.policy, detokenize, config.rollout, longest, compute_thread, None, experts)
        self._weights = Offload(keep=False)
        self._exchange = Exchange(self.engine)

    async def exchange(self, requests: Sequence[Request], aborts: Iterable[str]) -> tuple[Ended, int | None]:
        """Also returns the passes so far, as a sign of progress."""
        return await self._exchange.exchange(requests, aborts), self.engine.passes if self._exchange.up else None

    async def status(self) -> dict[str, Any]:
        return self._exchange.status()

    async def flush(self) -> None:
        await self.engine.flush()

    async def pause(self, drain: float = 0) -> None:
        await self._exchange.pause()
        await self.engine.hold(drain)

    def release(self, level: int) -> None:
        """After `pause`, which drops the cache. Level 2 drops the weights too."""
        self._exchange.state = "down"
        if level == 2:
            self.verified = None
            self._weights.release(self.policy.parameters())
        release_device_memory(self.device)

    def wake_weights(self) -> None:
        self._weights.restore()

    async def resume(self, version: int) -> None:
        if self.verified != version:
            raise RunError(f"The engine was told to serve version {version} of the weights, which it does not hold.")
        await self.engine.serve(version)
        self._exchange.resume(version)

    def targets(self) -> Mapping[str, Tensor]:
        parameters = stored_tensors(self.policy.model)
        parts = checkpoint_parts(self.policy.model)
        return {part.name: part.of(parameters[name].detach()) for name in parameters for part in parts[name]}
