"""vLLM's server API: its flags and HTTP routes."""

import base64
import io
import re
from pathlib import Path
from typing import Any

import msgpack  # type: ignore[import-untyped]
import numpy as np
import torch
from torch import Tensor

from treadle.engines.servers.api import Control, Nodes, ServerApi, ranked
from treadle.images import with_placeholders
from treadle.records import Ids, Request, TopLogprobs, Turn

_LOAD = re.compile(r"^vllm:num_requests_(?:running|waiting)\{.*\} (\S+)$", re.MULTILINE)
_RAW_VIEW = 3  # Its msgpack extension for a tensor's bytes.
_FOR_IMAGES = {
    "no-mm-device-do-normalize": True,  # Our pixel values are normalised already.
    "limit-mm-per-prompt": {"video": 0},  # Or it sets memory aside for the longest video.
}


def _meeting(nodes: Nodes) -> dict[str, Any]:
    return {
        "nnodes": nodes.count,
        "node-rank": nodes.rank,
        "master-addr": nodes.host,
        "master-port": nodes.ports[0],
        "data-parallel-rpc-port": nodes.ports[1],
        **({"headless": True, "api-server-count": None} if nodes.rank else {}),
    }


class Vllm(ServerApi):
    module = ("vllm.entrypoints.cli.main", "serve")
    owned = frozenset({"logprobs-mode", "uds", "middleware", "worker-extension-cls", "weight-transfer-config"})
    owned |= {"headless", "master-addr", "master-port", "data-parallel-rpc-port"}

    def flags(self, private: Path) -> dict[str, Any]:
        launch, role = self.launch, self.launch.spec.section
        return {
            "model": launch.source.name,
            "revision": launch.source.revision,
            "tokenizer-revision": launch.source.revision,
            "tensor-parallel-size": role.tensor,
            "data-parallel-size": role.data,
            "api-server-count": 1,  # Or each data-parallel rank has one, and an abort reaches only one of them.
            "enable-expert-parallel": role.expert > 1,
            "max-model-len": launch.spec.longest + 1,
            "max-num-seqs": role.max_running,
            "gpu-memory-utilization": role.share(launch.spec.sleeps) if launch.cuda or role.memory != "auto" else None,
            "kv-cache-memory-bytes": launch.cache_tokens and launch.cache_tokens * self._token_bytes(),
            "hf-overrides": {"head_dtype": "float32"} if launch.cuda else None,
            "logprobs-mode": "raw_logprobs" if launch.spec.temperature == 1 else "processed_logprobs",
            "max-logprobs": max(launch.spec.top_k, 20),
            "generation-config": "vllm",
            "enable-sleep-mode": launch.spec.sleeps and launch.cuda,
            "enable-return-routed-experts": launch.spec.experts,
            "enforce-eager": not launch.cuda,
            "middleware": "treadle_key.RequireKey",
            "worker-extension-cls": "treadle_vllm.Extension",
            "weight-transfer-config": {"backend": "treadle"},
            "disable-uvicorn-access-log": True,
            **(_FOR_IMAGES if launch.source.whole else {}),
            **(_meeting(launch.nodes) if launch.nodes else {}),
        }

    def _token_bytes(self) -> int:
        """The KV cache's bytes for one token, on one device."""
        shape = self.launch.source.config
        heads = getattr(shape, "num_key_value_heads", None) or shape.num_attention_heads
        width = getattr(shape, "head_dim", None) or shape.hidden_size // shape.num_attention_heads
        values = 2 * shape.num_hidden_layers * max(heads // self.launch.spec.section.tensor, 1) * width
        return values * getattr(torch, self.launch.dtype).itemsize

    def environment(self) -> dict[str, str]:
        cpu = {} if self.launch.cuda else {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        quiet = {"VLLM_HOST_IP": self.launch.host, "VLLM_NO_USAGE_STATS": "1"}
        return {"VLLM_SERVER_DEV_MODE": "1", "TREADLE_ENGINE_KEY": self.http.key, **quiet, **cpu}

    @staticmethod
    def encode(inputs: dict[str, Tensor]) -> bytes:
        """As vLLM serialises a `MultiModalKwargsItem`. A field says how several images' values make a batch."""
        item = {}
        for name, values in inputs.items():
            field: tuple[str, dict[str, Any]] = ("flat", {"slices": [(0, len(values))]})
            if not name.startswith("pixel"):
                values, field = values[0], ("batched", {"keep_on_cpu": True})
            data = msgpack.ExtType(_RAW_VIEW, values.flatten().view(torch.uint8).numpy().tobytes())
            item[name] = {"data": (str(values.dtype).removeprefix("torch."), tuple(values.shape), data), "field": field}
        return base64.b64encode(msgpack.packb(item))

    async def _prompt(self, ids: Ids) -> dict[str, Any]:
        images = await self.images(ids)
        if not images:
            return {"token_ids": ids}
        ranges = [
            {"offset": it.start, "length": len(it.own), "is_embed": None if all(it.own) else it.own} for it in images
        ]
        features = {
            "mm_hashes": {"image": [it.pixels.key for it in images]},
            "mm_placeholders": {"image": ranges},
            "kwargs_data": {"image": [it.pixels for it in images]},
        }
        return {"token_ids": with_placeholders(ids), "features": features}

    async def load(self, timeout: float) -> int:
        await self.http.get("/health", timeout)
        return int(sum(map(float, _LOAD.findall(await self.http.get("/metrics", timeout)))))

    async def generate(self, name: str, request: Request) -> Turn:
        sampling = {
            "max_tokens": request.max_tokens,
            "min_tokens": 0,
            "n": 1,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k or 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "seed": request.seed % 2**63,
            "stop": list(request.stop),
            "stop_token_ids": sorted(request.stop_ids),
            "ignore_eos": True,
            "detokenize": bool(request.stop),
            "logprobs": request.alternatives,
        }
        body = {"request_id": name, "sampling_params": sampling, **await self._prompt(request.context)}
        reply = await self.http.post("/inference/v1/generate", body)
        (choice,) = reply["choices"]
        ids, experts = tuple(choice["token_ids"] or ()), None
        if ids:
            self.check_count(reply["usage"]["prompt_tokens"], request.context)
        rows = choice["logprobs"]["content"] if ids else []
        count = request.alternatives
        tops = [ranked(((it["token_id"], it["logprob"]) for it in row["top_logprobs"]), count) for row in rows if count]
        if ids and self.launch.spec.experts:
            experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"]))).astype(np.int16)
        logprobs = tuple(row["logprob"] for row in rows)
        return Turn(request.context, ids, logprobs, (), choice["finish_reason"], experts, tuple(tops))

    async def abort(self, name: str) -> None:
        await self.http.post("/abort_requests", {"request_ids": [f"generate-tokens-{name}"]})

    async def score(self, context: Ids, ids: Ids, top_k: int) -> list[tuple[float, TopLogprobs]]:
        sampling = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": top_k, "detokenize": False}
        body = {"sampling_params": sampling, **await self._prompt(context + ids)}
        reply = await self.http.post("/inference/v1/generate", body)
        self.check_count(reply["usage"]["prompt_tokens"], context + ids)
        rows = zip(ids, reply["prompt_logprobs"][-len(ids) :], strict=True)
        return [
            (row[str(own)]["logprob"], ranked(((int(i), it["logprob"]) for i, it in row.items()), top_k))
            for own, row in rows
        ]

    def control(self) -> Control:
        return Control(
            flush=("/reset_prefix_cache?reset_running_requests=true", {}),
            pause=("/pause?mode=abort&clear_cache=true", {}),
            unpause=("/resume", {}),
            sleep={level: (f"/sleep?level={level}", {}) for level in (1, 2)},
            wake_weights=("/wake_up?tags=weights", {}),
            wake_cache=("/wake_up?tags=kv_cache", {}),
            begin_update=("/start_weight_update", {}),
            end_update=("/finish_weight_update", {}),
        )

    async def update(self, bucket: dict[str, Any]) -> None:
        await self.http.post("/update_weights", {"update_info": bucket})

    async def reload(self, folder: Path) -> None:
        await self.http.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
