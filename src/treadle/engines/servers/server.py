"""One server's state. Both kinds hang or refuse when asked for a change that they have already made, so none is."""

import asyncio
import os
import secrets
import statistics
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.accelerator.device import pick_dtype
from treadle.accelerator.kinds import accelerator
from treadle.engines.replica import EngineSpec
from treadle.engines.servers.api import HttpClient, Launch, Nodes, ServerApi
from treadle.engines.servers.engine import ServerEngine
from treadle.engines.servers.installed import check_installed
from treadle.engines.servers.process import ServerProcess, wait_until_ready
from treadle.engines.servers.sglang import Sglang
from treadle.engines.servers.vllm import Vllm
from treadle.errors import InputError, RunError
from treadle.model.loading import ModelSource
from treadle.records import Ids, Request, Turn

SERVER_APIS: dict[str, type[ServerApi]] = {"sglang": Sglang, "vllm": Vllm}
ATTACH_SECONDS = 10


class Server:
    def __init__(self, api: ServerApi, process: ServerProcess | None) -> None:
        self.api = api
        self.process = process
        self._control = api.control()
        self.exact = process is not None and api.launch.dtype == "float32"
        self._tempers = process is not None or api.launch.spec.temperature == 1
        self._paused = self._cache_away = self._weights_away = self._updating = False

    @property
    def serving(self) -> bool:
        return not self._paused

    async def pause(self) -> None:
        if not self._paused:
            self._paused = True
            await self.api.http.post(*self._control.pause)

    async def sleep(self, level: int) -> None:
        await self.pause()
        if not self._cache_away:
            # SGLang's pause returns before its scheduler is idle, and it then refuses to sleep. A flush waits for that.
            await self.api.http.post(*self._control.flush)
            await self.api.http.post(*self._control.sleep[level])
            self._cache_away = self._weights_away = True

    async def wake_weights(self) -> None:
        if self._weights_away:
            await self.api.http.post(*self._control.wake_weights)
            self._weights_away = False

    async def wake(self) -> None:
        await self.wake_weights()
        if self._cache_away:
            await self.api.http.post(*self._control.wake_cache)
            self._cache_away = False
        if self._paused:
            await self.api.http.post(*self._control.flush)
            await self.api.http.post(*self._control.unpause)
            self._paused = False

    async def check(self, engine: ServerEngine, probe: Turn | None) -> None:
        """Before it serves."""
        if probe:
            _check_probe(probe, (await engine.score([probe], 0)).logprob, self.exact)
            await self.check_tempering(probe.context[-1:])

    async def check_tempering(self, context: Ids) -> None:
        """Once, for a server that we did not start: its log-probabilities must follow the temperature."""
        if not self._tempers:
            drawn = await self.api.generate(secrets.token_hex(16), Request("", context, 0, 8, temperature=2))
            raw = await self.api.score(context, drawn.ids, 0)
            if statistics.fmean(abs(ours - it[0]) for ours, it in zip(drawn.logprobs, raw, strict=True)) < 0.05:
                raise InputError(
                    f"{self.api.http.url} ignores sampling.temperature in its log-probabilities. "
                    "Start vLLM with --logprobs-mode processed_logprobs, or SGLang with its defaults."
                )
            self._tempers = True

    async def update(self, bucket: dict[str, Any], first: bool, last: bool) -> None:
        if first and not self._updating:  # A sync that was given up left its session open.
            await self.api.http.post(*self._control.begin_update)
            self._updating = True
        await self.api.update(bucket)
        if last:
            await self.api.http.post(*self._control.end_update)
            self._updating = False

    def close(self) -> str:
        """Returns the end of the log of a server that we started."""
        return self.process.close() if self.process else ""


def _check_probe(probe: Turn, found: NDArray[np.float32], exact: bool) -> None:
    """A server takes a tensor under a name that it does not know, and says nothing. It then computes something else."""
    gaps = np.abs(found - np.array(probe.logprobs))
    # In bf16, rounding alone can send a token to another expert, so the typical token decides.
    gap, limit = (gaps.mean(), 2e-3) if exact else (np.median(gaps), 0.15)
    if not gap < limit:
        raise RunError(
            f"After the sync, the server's log-probabilities are {gap:.2g} from the trainer's, and rounding explains "
            f"{limit:g}. It did not load every weight, or does not compute this model as transformers does."
        )


def _place() -> tuple[int, int, int]:
    """This worker's rank, its rank on its node, and how many that node has."""
    rank, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
    return rank, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def count_nodes(spec: EngineSpec) -> int:
    """Of this worker's server. It has either a part of one node's devices, or all of those of several."""
    (rank, local_rank, local_size), span = _place(), spec.section.span
    here = min(local_size, span)
    if local_size % here or span % here or (rank - local_rank) % here:
        raise InputError(
            f"A server of {spec.name} has {span} devices, on one node or evenly on several, and a node has "
            f"{local_size}. Set {spec.key}.nodes."
        )
    return span // here


def start_server(
    spec: EngineSpec, source: ModelSource, device: torch.device, nodes: Nodes | None = None
) -> Server | None:
    """None, unless this worker is on the first of a server's devices on its node."""
    role = spec.section
    rank, local_rank, _ = _place()
    dtype = str(pick_dtype(spec.model.precision, device)).removeprefix("torch.")
    launch = Launch(spec, source, dtype, device.type == "cuda", nodes)
    if role.urls:
        return _attach(spec.key, role.urls[rank], launch, spec.timeout)
    if local_rank % role.span:
        return None
    if device.type not in ("cpu", "cuda"):
        raise InputError(
            f"{spec.key}: Treadle cannot launch {role.engine} on {device.type}. Start it, and give `urls`."
        )
    check_installed(spec.key, role)
    gpus = os.environ.get(accelerator().visible, "").split(",")[local_rank : local_rank + role.span]
    log = spec.logs / f"{spec.name}-{rank // role.span}{f'-node-{nodes.rank}' if nodes and nodes.rank else ''}.log"
    process = ServerProcess(SERVER_APIS[role.engine], launch, ",".join(gpus), log, spec.timeout)
    return Server(process.api, process)


def _attach(name: str, url: str, launch: Launch, timeout: float) -> Server:
    api = SERVER_APIS[launch.spec.section.engine](
        HttpClient(url, os.environ.get("TREADLE_ENGINE_KEY", ""), timeout), launch
    )
    try:
        asyncio.run(wait_until_ready(api, ATTACH_SECONDS))
    except RuntimeError as error:
        raise InputError(f"{name}.urls: {error} If it needs a key, put that in TREADLE_ENGINE_KEY.") from None
    return Server(api, None)
