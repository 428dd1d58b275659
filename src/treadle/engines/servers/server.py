"""One server's state. Both kinds hang or refuse when asked for a change that they have already made, so none is."""

import asyncio
import os
import secrets
import statistics
from typing import Any

import torch

from treadle.accelerator.device import pick_dtype
from treadle.accelerator.kinds import accelerator
from treadle.engines.replica import EngineSpec
from treadle.engines.servers.api import HttpClient, Launch, ServerApi
from treadle.engines.servers.installed import check_installed
from treadle.engines.servers.process import ServerProcess, wait_until_ready
from treadle.engines.servers.sglang import Sglang
from treadle.engines.servers.vllm import Vllm
from treadle.errors import InputError
from treadle.model.loading import ModelSource
from treadle.records import Ids, Request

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


def start_server(spec: EngineSpec, source: ModelSource, device: torch.device) -> Server | None:
    """None, unless this worker is on the first of a server's devices."""
    role = spec.section
    rank = int(os.environ.get("RANK", 0))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    dtype = str(pick_dtype(spec.model.precision, device)).removeprefix("torch.")
    launch = Launch(spec, source, dtype, cuda=device.type == "cuda")
    if role.urls:
        return _attach(spec.key, role.urls[rank], launch, spec.timeout)
    if local_size % role.span:
        raise InputError(
            f"A server of {spec.name} needs {role.span} devices on one node, and a node has {local_size}. "
            f"Set {spec.key}.nodes."
        )
    if local_rank % role.span:
        return None
    if device.type not in ("cpu", "cuda"):
        raise InputError(
            f"{spec.key}: Treadle cannot launch {role.engine} on {device.type}. Start it, and give `urls`."
        )
    check_installed(spec.key, role)
    gpus = os.environ.get(accelerator().visible, "").split(",")[local_rank : local_rank + role.span]
    log = spec.logs / f"{spec.name}-{rank // role.span}.log"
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
