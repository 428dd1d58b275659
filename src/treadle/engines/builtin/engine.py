"""The built-in engine's asynchronous face. Between two passes, and only then, requests join and leave."""

import asyncio
import functools
import math
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import torch.distributed as dist

from treadle.accelerator.choice import use_triton
from treadle.accelerator.device import total_memory
from treadle.accelerator.transfers import local
from treadle.compat.transformers import are_gated_experts
from treadle.config.roles import WHOLE_ENGINE_SHARE, RolloutConfig
from treadle.engines.builtin.packed import PackedRunner
from treadle.engines.builtin.plain import PlainRunner
from treadle.engines.builtin.scheduler import Leading, Limits, ModelRunner, Scheduler, connect, follow
from treadle.engines.constraint import Constraint
from treadle.engines.sample import Detokenize, Sample, check_request
from treadle.errors import InputError
from treadle.model.policy import Policy
from treadle.model.routing import Routing
from treadle.records import FinishReason, Request, Service, Turn
from treadle.system.threads import Background


class BuiltinEngine:
    def __init__(
        self,
        policy: Policy,
        detokenize: Detokenize,
        config: RolloutConfig,
        longest: int,
        executor: Executor,
        version: int | None = 0,
        experts: bool = False,
        limit: int | None = None,
        tokenizer: Any = None,
    ) -> None:
        """It is sized for requests of `longest` tokens, context included, and grows for longer ones up to `limit`.

        With `experts`, turns hold their routing. Only grammars need the `tokenizer`.
        """
        self.policy = policy
        allowed = _allowed_cache_tokens(config, policy, longest)
        self._limit = min(limit or longest, allowed)
        self._vocabulary = policy.model.get_input_embeddings().weight.shape[0]
        self._executor = executor
        if experts:
            policy.routing = policy.routing or Routing.of(policy)
        runner_class = _runner_for(policy)
        gains = runner_class is PackedRunner and _gains_from_drafts(policy)
        speculates = gains if config.speculate == "auto" else config.speculate

        def make_runner(tokens: int) -> ModelRunner:
            capacity = min(allowed, config.max_running * tokens)
            limits = Limits(capacity, config.max_running, tokens, config.sleep_level == 0, speculates)
            return runner_class(policy, limits, policy.routing if experts else None)

        constrain = functools.partial(Constraint, tokenizer=tokenizer, vocabulary=self._vocabulary)
        self._own_scheduler = Scheduler(make_runner, longest, detokenize, config.max_running, constrain)
        self._scheduler: Scheduler | Leading = self._own_scheduler
        self.passes = 0
        self._follows = False
        self._version = version or 0
        self._serving = version is not None
        self._open: dict[str, tuple[Sample, asyncio.Future[Turn]]] = {}
        self._joining: list[Sample] = []
        self._leaving: set[Sample] = set()
        self._between_passes = asyncio.Lock()
        self._pump: asyncio.Task[None] | None = None

    @property
    def runner(self) -> ModelRunner:
        return self._own_scheduler.runner

    def in_lockstep(self, group: Any) -> None:
        """With the other ranks of a tensor-parallel group. Only the first then takes requests."""
        if dist.get_rank(group):
            follow(self._own_scheduler, connect(group)[0], self._executor)
            self._follows = True
        else:
            self._scheduler = Leading(self._own_scheduler, connect(group))

    async def generate(self, request: Request) -> Turn:
        check_request(request, self._serving, self._open, self._vocabulary, self._limit)
        sample, future = Sample(request), asyncio.get_running_loop().create_future()
        self._open[request.id] = (sample, future)
        self._joining.append(sample)
        self._start()
        try:
            return await future
        except asyncio.CancelledError:
            await self.abort(request.id)
            raise

    async def abort(self, request_id: str) -> None:
        if request_id in self._open:
            self._leaving.add(self._open[request_id][0])
            self._start()

    async def flush(self) -> None:
        async with self._between_passes:
            if not self._follows:  # A follower's scheduler does only what the first rank's does.
                self._scheduler.flush()

    async def hold(self, drain: float = 0) -> None:
        """Stop admitting. What has not finished in `drain` seconds is set aside, with its tokens, until `serve`."""
        if self._open and drain:
            await asyncio.wait([future for _, future in self._open.values()], timeout=drain)
        self._serving = False
        await self.flush()

    async def serve(self, version: int) -> None:
        """Declare that the policy's weights are now this version."""
        await self.flush()
        self._version, self._serving = version, True
        self._start()

    def _start(self) -> None:
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while self._open and (self._serving or self._leaving):
            async with self._between_passes:
                try:
                    await self._pass()
                except Exception as error:
                    self._fail(error)

    async def _pass(self) -> None:
        for sample in self._joining:
            self._scheduler.add(sample)
        self._joining = []
        for sample in list(self._leaving):
            self._scheduler.remove(sample)
            self._finish(sample, "abort")
        if self._open and self._serving:
            step = self._executor.submit(self._scheduler.step, self._version)
            for sample, reason in await asyncio.wrap_future(step):
                self._finish(sample, reason)
            self.passes += 1

    def _finish(self, sample: Sample, reason: FinishReason) -> None:
        self._leaving.discard(sample)
        _, future = self._open.pop(sample.request.id)
        if not future.done():
            future.set_result(sample.turn(reason))

    def _fail(self, error: Exception) -> None:
        """A pass that broke fails every open request, and leaves the engine as new."""
        self._scheduler.reset()
        for _, future in self._open.values():
            if not future.done():
                future.set_exception(error)
        self._open, self._joining, self._leaving = {}, [], set()


def _runner_for(policy: Policy) -> Callable[[Policy, Limits, Routing | None], ModelRunner]:
    if not policy.capabilities.decodes_packed:
        return PlainRunner
    if use_triton(policy.device, policy.dtype):
        from treadle.engines.builtin import paged

        if paged.kernels_work(policy):
            return paged.PagedRunner
    return PackedRunner


def _gains_from_drafts(policy: Policy) -> bool:
    """In a mixture of experts each further token reads further weights. On a GPU the gain has not been measured."""
    return policy.device.type == "cpu" and not any(map(are_gated_experts, policy.modules()))


def _allowed_cache_tokens(config: RolloutConfig, policy: Policy, longest: int) -> int:
    shape = policy.model.config.get_text_config(decoder=True)
    values = sum(math.prod(seen.key) + math.prod(seen.value) for seen in policy.capabilities.attention)
    if not policy.capabilities.decodes_packed:
        values = 2 * shape.hidden_size * getattr(shape, "num_hidden_layers", 1)  # An estimate.
    total = total_memory(policy.device)
    room = config.share() * total
    if config.memory == "auto" and policy.device.type != "cpu":  # Beside a trainer, the plan has set `cache_tokens`.
        room = max(WHOLE_ENGINE_SHARE * total - sum(local(it).nbytes for it in policy.parameters()), 0)
    allowed = config.cache_tokens or int(room) // (values * policy.dtype.itemsize)
    if allowed < longest:
        raise InputError(
            f"rollout.{'cache_tokens' if config.cache_tokens else 'memory'} allows a KV cache of {allowed} tokens, but "
            f"the longest prompt and its completion take {longest}. Raise it, or lower sampling.max_tokens."
        )
    return allowed


class SharedEngine:
    """Both the `Engine` and the `WeightSync`. Requests wait while the trainer works."""

    def __init__(self, engine: BuiltinEngine, background: Background, drain: float = 0) -> None:
        self._engine = engine
        self._drain = drain
        self._background = background
        self._serving = asyncio.Event()
        self._version: int | None = None
        self._load = 0

    async def generate(self, request: Request) -> Turn:
        self._load += 1
        try:
            while not self._serving.is_set():
                await self._serving.wait()
            return await self._engine.generate(request)
        finally:
            self._load -= 1

    async def abort(self, request_id: str) -> None:
        await self._engine.abort(request_id)

    async def flush(self) -> None:
        await self._engine.flush()

    async def services(self) -> list[Service]:
        state: Any = "up" if self._serving.is_set() else "starting" if self._version is None else "draining"
        return [Service("rollout-0", "local", state, self._version, self._load)]

    def release(self) -> None:
        self._background.run(self._hold())

    def publish(self, version: int) -> None:
        self._background.run(self._serve(version))

    async def _hold(self) -> None:
        self._serving.clear()
        await self._engine.hold(self._drain)

    async def _serve(self, version: int) -> None:
        await self._engine.serve(version)
        self._version = version
        self._serving.set()
