"""The workers of the roles that grade: a sequence classifier, and a judge on the built-in engine.

Each is whole on its device. If it `sleeps`, it waits in host memory between calls.
"""

import asyncio
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from treadle.accelerator.device import pick_dtype, prepare_device
from treadle.accelerator.matmul import use_fastest
from treadle.accelerator.transfers import Offload, upload
from treadle.chat.tokenizer import verbatim
from treadle.config.roles import ModelSpec, RolloutConfig
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.model.classifier import find_classifier
from treadle.model.loading import find_model, load_model, load_policy
from treadle.records import Ids, Request, Turn
from treadle.system.threads import Background


def batch_tokens(device: torch.device) -> int:
    """In one pass of a classifier, padding included."""
    return 2048 if device.type == "cpu" else 16384


JUDGE_RUNNING = 64  # Verdicts that are decoded at once.


class GraderReplica:
    def __init__(self, model: Any, sleeps: bool) -> None:
        self.model = model
        self._sleeps = sleeps
        self._weights = Offload(keep=True, constant=True)
        self._sleep()

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        self._weights.restore()
        yield
        self._sleep()

    def _sleep(self) -> None:
        if self._sleeps:
            self._weights.release(self.model.parameters())


class ClassifierReplica(GraderReplica):
    """The stock forward pass, so each family pools as it was trained to."""

    def __init__(self, spec: ModelSpec, sleeps: bool) -> None:
        self._device = prepare_device()
        model = load_model(find_classifier(spec.name, spec.trust_remote_code), pick_dtype(spec.precision, self._device))
        use_fastest(model.to(self._device))
        self._pad = getattr(model.config.get_text_config(), "pad_token_id", None)
        super().__init__(model, sleeps)

    def logits(self, sequences: Sequence[Ids]) -> list[float]:
        found: dict[Ids, float] = {}
        waiting = sorted(sequences, key=len, reverse=True)
        with torch.no_grad(), self.awake():
            while waiting:
                # Without a padding token, transformers cannot tell where a shorter sequence ends.
                count = 1 if self._pad is None else max(batch_tokens(self._device) // len(waiting[0]), 1)
                batch, waiting = waiting[:count], waiting[count:]
                found |= zip(batch, self._forward(batch), strict=True)
        return [found[ids] for ids in sequences]

    def _forward(self, batch: Sequence[Ids]) -> list[float]:
        width = len(batch[0])
        ids = torch.tensor([[*it, *[self._pad] * (width - len(it))] for it in batch])
        mask = torch.arange(width) < torch.tensor([[len(it)] for it in batch])
        output = self.model(input_ids=upload(ids, self._device), attention_mask=upload(mask.long(), self._device))
        return output.logits[:, 0].float().cpu().tolist()


class JudgeReplica(GraderReplica):
    def __init__(self, spec: ModelSpec, sleeps: bool, cache_tokens: int) -> None:
        device = prepare_device()
        source = find_model(spec.name, spec.trust_remote_code)
        policy = load_policy(source, pick_dtype(spec.precision, device), device)
        section = RolloutConfig(cache_tokens=cache_tokens, max_running=JUDGE_RUNNING, sleep_level=2)
        detokenize = functools.partial(verbatim, source.tokenizer)
        longest = min(cache_tokens, source.context or cache_tokens)
        self._background = Background()
        self._engine = BuiltinEngine(policy, detokenize, section, longest, self._background)
        super().__init__(policy.model, sleeps)

    def generate(self, requests: Sequence[Request]) -> list[Turn]:
        with self.awake():
            return self._background.run(self._generate(requests))

    def close(self) -> None:
        self._background.close()

    async def _generate(self, requests: Sequence[Request]) -> list[Turn]:
        turns = await asyncio.gather(*map(self._engine.generate, requests))
        await self._engine.flush()  # Prefixes left in the cache would change the rounding of the next call.
        return list(turns)
