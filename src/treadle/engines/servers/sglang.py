"""SGLang's server API: its flags and HTTP routes."""

import base64
import json
import os
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.engines.servers.api import Control, Nodes, ServerApi, ranked
from treadle.images import ImageLayout, with_placeholders
from treadle.records import Ids, Request, TopLogprobs, Turn
from treadle.system.sockets import host_and_port

_CACHE = ["kv_cache", "cuda_graph"]
_ON_A_CPU = {
    "device": "cpu",
    "attention-backend": "torch_native",
    "disable-overlap-schedule": True,
    "sleep-on-idle": True,
}


class Sglang(ServerApi):
    module = ("sglang.launch_server",)
    owned = frozenset({"model-path", "config", "admin-api-key", "tp", "tp-size", "dp", "dp-size", "ep-size", "pp-size"})
    owned |= {"dist-init-addr", "nccl-init-addr"}

    def flags(self, private: Path) -> dict[str, Any]:
        launch, role = self.launch, self.launch.spec.section
        keys = private / "keys.yaml"
        keys.write_text(json.dumps({"api-key": self.http.key, "admin-api-key": self.http.key}))
        return {
            "config": keys,
            "model-path": launch.source.name,
            "revision": launch.source.revision,
            "tp-size": role.span,
            "attn-dp-size": role.data if role.data > 1 else None,
            "ep-size": role.expert,
            "mem-fraction-static": role.share(launch.spec.sleeps),
            "max-total-tokens": launch.cache_tokens,
            "max-running-requests": role.max_running,
            "enable-fp32-lm-head": launch.dtype != "float32",
            "enable-memory-saver": launch.spec.sleeps and launch.cuda,
            "enable-weights-cpu-backup": launch.spec.sleeps and launch.cuda and not launch.spec.synced,
            "enable-return-routed-experts": launch.spec.experts,
            "custom-weight-loader": "treadle_bucket.load_into",
            "mm-feature-transport": "cpu" if launch.source.whole else None,  # Its pool on a GPU would not sleep.
            "sampling-defaults": "openai",
            "skip-server-warmup": True,  # Its greedy request would change the seeded draws that run beside it.
            "log-level-http": "warning",
            **({} if launch.cuda else _ON_A_CPU),
            **(_meeting(launch.nodes) if launch.nodes else {}),
        }

    def environment(self) -> dict[str, str]:
        own = {} if self.launch.cuda else {"SGLANG_USE_CPU_ENGINE": "1"}
        own["SGLANG_MAMBA_CONV_DTYPE"] = self.launch.dtype  # Linear attention's state is otherwise always in bf16.
        images = {
            "SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE": "treadle_sglang",
            # Its default. Unless this is set, it keeps no features of Qwen3-VL's on Hopper.
            "SGLANG_VLM_CACHE_SIZE_MB": os.environ.get("SGLANG_VLM_CACHE_SIZE_MB", "100"),
        }
        ours = {"SGLANG_HOST_IP": self.launch.host, "SGLANG_RETURN_ORIGINAL_LOGPROB": "0"}
        return ours | own | (images if self.launch.source.whole else {})

    @staticmethod
    def encode(inputs: dict[str, Tensor]) -> bytes:
        return base64.b64encode(safetensors.torch.save(inputs))

    async def _prompt(self, ids: Ids) -> dict[str, Any]:
        """`image_data` may hold only strings. The first tells `guest.treadle_sglang` where the others go."""
        images = await self.images(ids)
        if not images:
            return {"input_ids": ids}
        places = [(it.pixels.key, it.start, it.start + len(it.own) - 1) for it in images]
        layout = json.dumps({"images": places, "positions": ImageLayout.of(ids).rope.tolist()})
        return {"input_ids": with_placeholders(ids), "image_data": [layout, *(it.pixels for it in images)]}

    async def load(self, timeout: float) -> int:
        loads = (await self.http.get("/v1/loads?include=core", timeout))["loads"]
        return sum(rank["num_running_reqs"] + rank["num_waiting_reqs"] for rank in loads)

    async def generate(self, name: str, request: Request) -> Turn:
        sampling = {
            "max_new_tokens": request.max_tokens,
            "min_new_tokens": 0,
            "n": 1,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "sampling_seed": request.seed % 2**31,
            "stop": list(request.stop),
            "stop_token_ids": sorted(request.stop_ids),
            "ignore_eos": not request.stop_ids,  # It would ignore those too.
        }
        wanted = {
            "return_logprob": True,
            "top_logprobs_num": request.alternatives,
            "return_routed_experts": self.launch.spec.experts,
        }
        body = {"rid": name, "sampling_params": sampling, **wanted, **await self._prompt(request.context)}
        reply = await self.http.post("/generate", body)
        facts = reply["meta_info"]
        ids = tuple(reply.get("output_ids") or ())
        if ids:
            self.check_count(facts["prompt_tokens"], request.context)
        logprobs = tuple(entry[0] for entry in (facts.get("output_token_logprobs") or ())[: len(ids)])
        experts = None
        if ids and self.launch.spec.experts:
            experts = self._experts(facts["routed_experts"], len(request.context) + len(ids) - 1)
        tops = [_ranked(top) for top in facts.get("output_top_logprobs") or ()] if request.alternatives else []
        return Turn(request.context, ids, logprobs, (), facts["finish_reason"]["type"], experts, tuple(tops))

    def _experts(self, text: str, tokens: int) -> NDArray[np.int16]:
        shape = self.launch.source.config
        bare = np.frombuffer(base64.b64decode(text), np.int32)
        return bare.reshape(-1, shape.num_hidden_layers, shape.num_experts_per_tok)[:tokens].astype(np.int16)

    async def abort(self, name: str) -> None:
        await self.http.post("/abort_request", {"rid": name})

    async def score(self, context: Ids, ids: Ids, top_k: int) -> list[tuple[float, TopLogprobs]]:
        wanted = {"return_logprob": True, "logprob_start_len": len(context) - 1, "top_logprobs_num": top_k}
        body = {"sampling_params": {"max_new_tokens": 0, "temperature": 1.0}, **wanted}
        facts = (await self.http.post("/generate", body | await self._prompt(context + ids)))["meta_info"]
        self.check_count(facts["prompt_tokens"], context + ids)
        tops = facts["input_top_logprobs"][1:] if top_k else [[]] * len(ids)
        rows = zip(facts["input_token_logprobs"][1:], tops, strict=True)
        return [(own[0], _ranked(top)) for own, top in rows]

    def control(self) -> Control:
        release, resume = "/release_memory_occupation", "/resume_memory_occupation"
        everything = {"tags": [*_CACHE, "weights"]}  # A scorer's weights move to host memory even at level 1.
        return Control(
            flush=(f"/flush_cache?timeout={min(self.http.timeout, 60)}", {}),
            pause=("/pause_generation", {"mode": "abort"}),
            unpause=("/continue_generation", {}),
            sleep={1: (release, {"tags": _CACHE} if self.launch.spec.synced else everything), 2: (release, everything)},
            wake_weights=(resume, {"tags": ["weights"]}),
            wake_cache=(resume, {"tags": _CACHE}),
            begin_update=("/begin_weight_update", {}),
            end_update=("/end_weight_update", {}),
        )

    async def update(self, bucket: dict[str, Any]) -> None:
        # The route takes (name, tensor) pairs for each rank. Ours is one name, which says where the real ones are.
        payload = base64.b64encode(pickle.dumps([(json.dumps(bucket), torch.empty(0))])).decode()
        body = {"serialized_named_tensors": [payload] * self.launch.spec.section.span, "flush_cache": False}
        await self.http.post("/update_weights_from_tensor", body | {"load_format": "treadle_bucket.load_into"})

    async def reload(self, folder: Path) -> None:
        await self.http.post("/update_weights_from_disk", {"model_path": str(folder), "load_format": "auto"})


def _meeting(nodes: Nodes) -> dict[str, Any]:
    return {"nnodes": nodes.count, "node-rank": nodes.rank, "dist-init-addr": host_and_port(nodes.host, nodes.ports[0])}


def _ranked(top: list[Any]) -> TopLogprobs:
    return ranked(((token, logprob) for logprob, token, _ in top), len(top))
