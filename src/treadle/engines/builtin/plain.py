"""The model runner for the plain path and for hybrid models, with transformers' own forward pass and cache.

Samples that join together with the same tokens form a cohort. Its prompt is computed once, and then it is one batch
with a row for each sample and no padding.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.engines.builtin.sampler import SampledTokens, draw_for
from treadle.engines.builtin.scheduler import Limits
from treadle.engines.sample import Sample
from treadle.errors import InputError
from treadle.images import ImageLayout, has_images, with_placeholders
from treadle.model.policy import Policy
from treadle.model.routing import Routing
from treadle.records import Ids


@dataclass(eq=False)
class _Cohort:
    rows: list[Sample] = field(default_factory=list)  # In the order of the cache. Some may have left since.
    cache: Any = None
    position: int | None = None  # RoPE's, of the next token. Without images, the cache knows it.


class PlainRunner:
    def __init__(self, policy: Policy, limits: Limits, routing: Routing | None = None) -> None:
        self._policy = policy
        self._routing = routing
        self._capacity = limits.cache_tokens
        self.clear()

    def clear(self) -> None:
        self._cohorts: dict[Sample, _Cohort] = {}
        self._joining: dict[Ids, _Cohort] = {}

    def overfull(self) -> bool:
        return False  # A sample's whole length is set aside when it joins.

    def admit(self, sample: Sample) -> bool:
        requests = [other.request for other in (sample, *self._cohorts)]
        if sum(len(request.context) + request.max_tokens for request in requests) > self._capacity:
            return False
        self._cohorts[sample] = self._joining.setdefault(sample.tokens, _Cohort())
        self._cohorts[sample].rows.append(sample)
        return True

    def room(self) -> int:
        return 0  # The stock cache cannot take a token back.

    def release(self, sample: Sample) -> None:
        del self._cohorts[sample]

    def advance(self, samples: Sequence[Sample]) -> SampledTokens:
        self._joining = {}
        hidden: dict[Sample, Tensor] = {}
        for cohort in dict.fromkeys(self._cohorts.values()):
            with self._routing.watching() if self._routing else contextlib.nullcontext() as choices:
                fresh = self._policy.capabilities.stock_cache and cohort.cache is None
                states = self._run(cohort)
            if choices:
                _note_experts(choices.array(), cohort.rows, rows=1 if fresh else len(cohort.rows))
            hidden.update(zip(cohort.rows, states, strict=True))
        return draw_for(samples, self._policy.head.logits(torch.stack([hidden[sample] for sample in samples])))

    def _run(self, cohort: _Cohort) -> Tensor:
        """The last hidden state of each row that is still running."""
        policy, device = self._policy, self._policy.device
        kept = [at for at, sample in enumerate(cohort.rows) if self._cohorts.get(sample) is cohort]
        shrunk = len(kept) < len(cohort.rows)
        cohort.rows = [cohort.rows[at] for at in kept]
        if not policy.capabilities.stock_cache:
            if has_images(cohort.rows[0].request.context):
                raise InputError("This model reads no images, since its cache cannot be used.")
            tokens = torch.tensor([sample.tokens for sample in cohort.rows], device=device)
            return policy.run(tokens, use_cache=False)[0][:, -1]
        if cohort.cache is None:
            ids = cohort.rows[0].tokens
            images = ImageLayout.of(ids) if has_images(ids) else None
            tokens = torch.tensor([with_placeholders(ids)], device=device)
            hidden, cohort.cache = policy.run(tokens, images, use_cache=True)
            cohort.position = len(ids) + cohort.rows[0].shift if images else None
            cohort.cache.reorder_cache(torch.zeros(len(kept), dtype=torch.long, device=device))
            return hidden[:, -1].repeat(len(kept), 1)
        if shrunk:
            cohort.cache.reorder_cache(torch.tensor(kept, device=device))
        tokens = torch.tensor([[sample.last_token] for sample in cohort.rows], device=device)
        options: dict[str, Any] = {}
        if cohort.position is not None:
            options["position_ids"] = torch.full_like(tokens, cohort.position)
            cohort.position += 1
        return policy.run(tokens, use_cache=True, cache=cohort.cache, **options)[0][:, -1]


def _note_experts(chosen: NDArray[np.int16], samples: Sequence[Sample], rows: int) -> None:
    """The pass read `rows` rows of tokens: one for each sample, or one for all."""
    for at, sample in enumerate(samples):
        read = chosen.reshape(rows, -1, *chosen.shape[1:])[at % rows]
        sample.experts.append(read[-1:].copy() if sample.ids else read)
