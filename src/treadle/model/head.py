"""From hidden states to log-probabilities, one slice of the vocabulary at a time, in both directions.

Shapes: P tokens, W the hidden width, V the vocabulary, C the ids in one slice.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.devices.accelerator import tile_elements
from treadle.devices.matmul import product
from treadle.records import Scores

MIN_SLICE = 256


@dataclass(frozen=True)
class Head:
    """logits = softcap(scale x (hidden @ weight.T + bias))."""

    weight: Tensor  # [V, W]
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, hidden: Tensor, ids: slice = slice(None)) -> Tensor:
        """[P, C] in fp32, outside autograd."""
        logits = product(hidden.to(self.weight.dtype), self.weight[ids]).float()
        if self.bias is not None:
            logits += self.bias[ids]
        if self.scale != 1:
            logits *= self.scale
        return logits if self.softcap is None else logits.div_(self.softcap).tanh_().mul_(self.softcap)

    def score(self, hidden: Tensor, targets: Tensor, temperature: float) -> Scores[Tensor]:
        return Scores(*_Score.apply(hidden.to(self.weight.dtype), self.weight, self.bias, targets, self, temperature))

    def slices(self, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each slice of ids, whether each target is in it as [P, 1], and if so where."""
        size = max(MIN_SLICE, tile_elements(targets.device) // max(len(targets), 1) // MIN_SLICE * MIN_SLICE)
        for start in range(0, len(self.weight), size):
            end = min(start + size, len(self.weight))
            column = (targets[:, None] - start).clamp(0, end - start - 1)
            yield slice(start, end), column + start == targets[:, None], column


class LogitsHead:
    """Stands in where a model's head is not of the form above, and its "hidden states" are its whole logits."""

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.float()

    def score(self, hidden: Tensor, targets: Tensor, temperature: float) -> Scores[Tensor]:
        logprobs = (hidden.float() / temperature).log_softmax(-1)
        return Scores(logprobs.gather(1, targets[:, None])[:, 0], torch.special.entr(logprobs.detach().exp()).sum(-1))


class _Score(torch.autograd.Function):
    """Keeps only each token's normaliser for the backward pass, which computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, temperature: float
    ) -> tuple[Tensor, Tensor]:
        chosen = torch.zeros(len(targets), 1, device=hidden.device)
        normalisers, means = [], []  # For each slice: its log-sum-exp, and its mean logit under its own softmax.
        for ids, inside, column in head.slices(targets):
            logits = head.logits(hidden, ids)
            if temperature != 1:
                logits /= temperature
            chosen = torch.where(inside, logits.gather(1, column), chosen)
            peak = logits.amax(1, keepdim=True)
            masses = logits.sub_(peak).exp()
            total = masses.sum(1, keepdim=True)
            normalisers.append(peak + total.log())
            means.append(peak + masses.mul_(logits).sum(1, keepdim=True) / total)
        by_slice = torch.cat(normalisers, dim=1)
        normaliser = by_slice.logsumexp(1, keepdim=True)
        entropy = (by_slice.softmax(1) * (normaliser - torch.cat(means, dim=1))).sum(1)
        ctx.save_for_backward(hidden, weight, bias, targets, normaliser)
        ctx.form = (head.scale, head.softcap, temperature)
        ctx.mark_non_differentiable(entropy)
        return (chosen - normaliser)[:, 0], entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normaliser = ctx.saved_tensors
        scale, softcap, temperature = ctx.form
        head = Head(weight, bias, scale, softcap)
        for_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        for_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        factor = grad[:, None] * (-scale / temperature)
        for ids, inside, column in head.slices(targets):
            logits = head.logits(hidden, ids)
            slope = factor if softcap is None else factor * (1 - (logits / softcap).square())
            if temperature != 1:
                logits /= temperature
            # The derivative of a log-softmax is the target's one-hot less the probabilities.
            for_logits = logits.sub_(normaliser).exp_().scatter_add_(1, column, -inside.float()).mul_(slope)
            for_logits = for_logits.to(weight.dtype)
            for_hidden += product(for_logits, weight[ids].T)
            if for_weight is not None:
                for_weight[ids] = product(for_logits.T, hidden.T)
            if for_bias is not None:
                for_bias[ids] = for_logits.sum(0)
        return for_hidden.to(hidden.dtype), for_weight, for_bias, None, None, None
