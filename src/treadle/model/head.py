"""From hidden states to log-probabilities, one slice of the vocabulary at a time, forward and backward.

Shapes: P tokens, W the hidden width, V the vocabulary, C the ids in one slice, K the ids asked about for each token.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from treadle.accelerator.choice import Results, noise, trusted, use_triton
from treadle.accelerator.device import exp, kept_logits, tile_elements
from treadle.accelerator.matmul import add_product, product
from treadle.model.allowed import Allowed
from treadle.records import Scores

MIN_SLICE = 256
ABSENT = -30.0  # A teacher's log-probability of an id that only the student's head has.


@dataclass(frozen=True)
class Vocabulary:
    """This rank's shard of a vocabulary-parallel head. The last rank's rows may end in padding."""

    start: int
    size: int  # Of the whole.
    group: Any


@dataclass(frozen=True)
class Head:
    """logits = softcap(scale x (hidden @ weight.T + bias)) / temperature."""

    weight: Tensor | None  # [V, W]. None for a head of no known form, whose "hidden states" are its whole logits.
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    vocabulary: Vocabulary | None = None  # Then each rank has its own part of the gradient of the hidden states.
    fused: bool = False  # Whether a kernel does all that follows each slice's matmul. `score` decides.
    allowed: Allowed | None = None  # For tokens that were sampled under a grammar.

    def logits(self, hidden: Tensor, ids: slice = slice(None)) -> Tensor:
        """[P, C] in fp32, outside autograd."""
        logits = self._unrestricted(hidden, ids)
        return self.allowed.restrict(logits, ids.start or 0) if self.allowed else logits

    def _unrestricted(self, hidden: Tensor, ids: slice) -> Tensor:
        ids = self.rows(ids)
        if self.weight is None:
            return hidden[:, ids].float() / self.temperature
        logits = product(hidden.to(self.weight.dtype), self.weight[ids]).float()
        if self.bias is not None:
            logits += self.bias[ids]
        if self.scale != 1:
            logits *= self.scale
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits if self.temperature == 1 else logits.div_(self.temperature)

    def score(
        self, hidden: Tensor, targets: Tensor, ids: Tensor | None = None, teacher: "TeacherDistribution | None" = None
    ) -> Scores[Tensor]:
        """The targets' log-probabilities and the entropy, and on request those of [P, K] `ids` and the divergence."""
        hidden = hidden if self.weight is None else hidden.to(self.weight.dtype)
        asked = targets[:, None] if ids is None else torch.cat([targets[:, None], ids], dim=1)
        simple = self.weight is not None and ids is None and teacher is None and len(hidden) > 0
        fused = simple and not self.allowed and use_triton(hidden.device, hidden.dtype)
        head = replace(
            self, fused=fused and _kernels_work(hidden.device, hidden.dtype, self.bias is not None, self.softcap)
        )
        logprobs, entropy, divergence = _Score.apply(hidden, self.weight, self.bias, asked, head, teacher)
        at_ids = None if ids is None else logprobs[:, 1:]
        return Scores(logprobs[:, 0], entropy, at_ids=at_ids, divergence=divergence if teacher else None)

    @torch.no_grad()
    def top_k(self, hidden: Tensor, count: int) -> Tensor:
        """[P, count] The ids with the highest logits."""
        best = hidden.new_zeros(len(hidden), 0, dtype=torch.float32)
        ids = hidden.new_zeros(len(hidden), 0).long()
        for part in self.slices(hidden):
            logits, found = self.logits(hidden, part).topk(min(count, part.stop - part.start), sorted=False)
            both = torch.cat([best, logits], dim=1)
            best, kept = both.topk(min(count, both.shape[1]))
            ids = torch.cat([ids, found + part.start], dim=1).gather(1, kept)
        if self.vocabulary:
            missing = (0, count - ids.shape[1])
            best = self.side_by_side(F.pad(best, missing, value=-torch.inf))
            ids = self.side_by_side(F.pad(ids, missing))
            return ids.gather(1, best.topk(count).indices)
        return ids

    def slices(self, hidden: Tensor) -> Iterator[slice]:
        """This rank's ids, in slices whose logits are small enough to hold."""
        rows = hidden.shape[1] if self.weight is None else len(self.weight)
        first, end = (self.vocabulary.start, self.vocabulary.size) if self.vocabulary else (0, rows)
        elements = tile_elements(hidden.device) * (4 if self.fused else 1)  # The kernels need no temporaries.
        size = max(MIN_SLICE, elements // max(len(hidden), 1) // MIN_SLICE * MIN_SLICE)
        end = min(first + rows, end)
        return (slice(start, min(start + size, end)) for start in range(first, end, size))

    def rows(self, ids: slice) -> slice:
        return slice(ids.start - self.vocabulary.start, ids.stop - self.vocabulary.start) if self.vocabulary else ids

    def side_by_side(self, values: Tensor, dim: int = 1) -> Tensor:
        """All-gather over the vocabulary-parallel ranks, along `dim`."""
        if self.vocabulary is None:
            return values
        parts = [torch.empty_like(values) for _ in range(dist.get_world_size(self.vocabulary.group))]
        dist.all_gather(parts, values.contiguous(), self.vocabulary.group)
        return torch.cat(parts, dim)

    def summed(self, values: Tensor) -> Tensor:
        """The sum over the vocabulary-parallel ranks."""
        return self.side_by_side(values[None], 0).sum(0) if self.vocabulary else values

    @torch.no_grad()
    def whole_copy(self) -> "Head":
        weight, bias = (None if it is None else it.clone() for it in (self.weight, self.bias))
        if self.vocabulary and weight is not None:
            weight = self.side_by_side(weight, 0)[: self.vocabulary.size]
        return replace(self, weight=weight, bias=bias, vocabulary=None)


class _Kept:
    """[P, C] values of slices that will be needed again, as far as there is room. The others are computed twice."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._values: dict[tuple[int, int], Tensor] = {}

    def keep(self, part: slice, values: Tensor) -> Tensor:
        if values.numel() <= self._room:
            self._room -= values.numel()
            self._values[part.start, part.stop] = values
        return values

    def get(self, part: slice, compute: Callable[[], Tensor]) -> Tensor:
        """The caller must leave the result as it is."""
        return self.keep(part, self.take(part, compute))

    def take(self, part: slice, compute: Callable[[], Tensor]) -> Tensor:
        """The caller may overwrite the result."""
        if (values := self._values.pop((part.start, part.stop), None)) is None:
            return compute()
        self._room += values.numel()
        return values


class TeacherDistribution:
    """A teacher's distribution at each of P tokens, and how a student's is compared with it."""

    @torch.no_grad()
    def __init__(self, head: Head, hidden: Tensor, terms: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._head, self._hidden, self._terms = head, hidden, terms
        self._logits = _Kept(kept_logits(hidden.device))
        by_slice = [self._logits.keep(part, head.logits(hidden, part)).logsumexp(1) for part in head.slices(hidden)]
        self._normaliser = torch.stack(by_slice, dim=1).logsumexp(1, keepdim=True)

    def compare(self, student: Tensor, ids: slice) -> tuple[Tensor, Tensor]:
        """[P, C] log-probabilities give each token's sum of terms, and its derivative by each of them."""
        teacher = self._logits.take(ids, lambda: self._head.logits(self._hidden, ids)).sub_(self._normaliser)
        if missing := student.shape[1] - teacher.shape[1]:
            teacher = F.pad(teacher, (0, missing), value=ABSENT)
        with torch.enable_grad():
            student = student.detach().requires_grad_()
            sums = self._terms(teacher, student).sum(1)
            return sums.detach(), torch.autograd.grad(sums.sum(), student)[0]


def _combined(normalisers: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
    """Merge the log-sum-exps and mean logits of several parts of the vocabulary, one part a column."""
    return normalisers.logsumexp(1, keepdim=True), (normalisers.softmax(1) * means).sum(1, keepdim=True)


def _within(ids: Tensor, part: slice) -> tuple[Tensor, Tensor]:
    """Whether each id is in the slice, and if so where."""
    column = (ids - part.start).clamp(0, part.stop - part.start - 1)
    return column + part.start == ids, column


class _Score(torch.autograd.Function):
    """The backward pass needs only a few numbers a token. It computes again whatever slices were not kept."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Any, bias: Any, ids: Tensor, head: Head, teacher: TeacherDistribution | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        chosen = torch.zeros(ids.shape, device=hidden.device)
        normalisers, means = [], []  # For each slice: its log-sum-exp, and its mean logit under its own softmax.
        room = kept_logits(hidden.device) if teacher or any(ctx.needs_input_grad) else 0
        ctx.logits, ctx.slopes = _Kept(room), _Kept(room)
        for part in head.slices(hidden):
            normaliser, mean, inside = _moments(head, hidden, ids, part, ctx.logits)
            normalisers.append(normaliser)
            means.append(mean)
            chosen += inside
        normaliser, mean = _combined(torch.cat(normalisers, dim=1), torch.cat(means, dim=1))
        normaliser, mean = _combined(head.side_by_side(normaliser), head.side_by_side(mean))
        chosen = head.summed(chosen)
        entropy = (normaliser - mean)[:, 0]
        divergence, slope_sum = torch.zeros_like(entropy), torch.zeros_like(entropy)
        if teacher:
            for part in head.slices(hidden):
                logits = ctx.logits.get(part, functools.partial(head.logits, hidden, part))
                sums, slopes = teacher.compare(logits - normaliser, part)
                divergence += sums
                slope_sum += ctx.slopes.keep(part, slopes).sum(1)
            divergence, slope_sum = head.summed(divergence), head.summed(slope_sum)
        ctx.save_for_backward(hidden, weight, bias, ids, normaliser, entropy, slope_sum)
        ctx.head, ctx.teacher = replace(head, weight=None, bias=None), teacher
        ctx.set_materialize_grads(False)
        return chosen - normaliser, entropy, divergence

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, *saved = ctx.saved_tensors
        head = replace(ctx.head, weight=weight, bias=bias)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        # Adding to the gradient of earlier micro-batches spares a second tensor of that size.
        earlier = weight.grad if ctx.needs_input_grad[1] and weight.is_leaf else None
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] and earlier is None else earlier
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        grads = tuple(None if grad is None else grad * (head.scale / head.temperature) for grad in grads)
        for part in head.slices(hidden):
            grad_logits = _slice_gradient(head, hidden, part, ctx, saved, grads)
            if weight is None:
                grad_hidden[:, part] = grad_logits
                continue
            grad_logits = grad_logits.to(weight.dtype)
            part = head.rows(part)
            add_product(grad_hidden, grad_logits, weight[part].T)
            if grad_weight is not None:
                add_product(grad_weight[part], grad_logits.T, hidden.T)
            if grad_bias is not None:
                grad_bias[part] = grad_logits.sum(0)
        return grad_hidden.to(hidden.dtype), grad_weight if earlier is None else None, grad_bias, None, None, None


def _moments(head: Head, hidden: Tensor, ids: Tensor, part: slice, kept: _Kept) -> tuple[Tensor, ...]:
    """Of one slice: [P, 1] its log-sum-exp and its mean logit, and [P, K] the logits of the ids, or 0 outside it."""
    if head.fused:
        from treadle.accelerator.kernels.head import moments

        return moments(*_kernel_arguments(head, hidden, ids, part))[:, :, None].unbind()
    logits = kept.keep(part, head.logits(hidden, part))
    inside, column = _within(ids, part)
    chosen = torch.where(inside, logits.gather(1, column), 0)
    peak = logits.amax(1, keepdim=True)
    shifted = logits - peak
    masses = exp(shifted)
    total = masses.sum(1, keepdim=True)
    return peak + total.log(), peak + masses.mul_(shifted).sum(1, keepdim=True) / total, chosen


def _slice_gradient(head: Head, hidden: Tensor, part: slice, ctx: Any, saved: list[Tensor], grads: Any) -> Tensor:
    """[P, C] The gradient of one slice's matmul."""
    if head.fused:
        from treadle.accelerator.kernels.head import to_gradient

        ids, normaliser, entropy, _ = saved
        given = [torch.zeros_like(entropy) if it is None else it.flatten() for it in (normaliser, entropy, *grads[:2])]
        return to_gradient(*_kernel_arguments(head, hidden, ids, part), torch.stack(given))
    logits = ctx.logits.take(part, lambda: head.logits(hidden, part))
    slope = None if head.softcap is None else 1 - (logits * (head.temperature / head.softcap)).square()
    grad_logits = _for_logits(logits, part, ctx, saved, grads)
    return grad_logits if slope is None else grad_logits.mul_(slope)


def _kernel_arguments(head: Head, hidden: Tensor, ids: Tensor, part: slice) -> tuple[Tensor, Tensor, Any]:
    assert head.weight is not None
    bias = None if head.bias is None else head.bias[head.rows(part)]
    form = bias, float(head.scale), head.softcap and float(head.softcap), float(head.temperature)
    return F.linear(hidden, head.weight[head.rows(part)]), ids[:, 0] - part.start, form


@functools.cache
def _kernels_work(device: torch.device, dtype: torch.dtype, biased: bool, softcap: float | None) -> bool:
    like = torch.empty(0, device=device, dtype=dtype)
    inputs = noise(6, 16, like=like), noise(1280, 16, like=like), noise(1280, like=like) if biased else None
    targets = 255 * torch.arange(6, device=device)[:, None]
    learning = [it for it in inputs if it is not None]

    def forward_backward(fused: bool) -> Results:
        head = Head(inputs[1], inputs[2], 0.5, softcap, 0.8, fused=fused)
        with torch.enable_grad():
            logprobs, entropy, _ = _Score.apply(
                *(it if it is None else it.requires_grad_() for it in inputs), targets, head, None
            )
            return logprobs, entropy, *torch.autograd.grad(logprobs.sum() + entropy.sum(), learning)

    return trusted("the fused head", dtype, lambda: (forward_backward(True), forward_backward(False)))


def _for_logits(logits: Tensor, part: slice, ctx: Any, saved: list[Tensor], grads: tuple[Any, ...]) -> Tensor:
    """The gradient through a log-softmax: each id's own derivative, less its probability times the sum of them all."""
    ids, normaliser, entropy, slope_sum = saved
    grad_logprobs, grad_entropy, grad_divergence = grads
    logprobs = logits.sub_(normaliser)
    total, own = torch.zeros_like(normaliser), None
    if grad_logprobs is not None:
        total = total + grad_logprobs.sum(1, keepdim=True)
    if grad_entropy is not None:
        total = total + grad_entropy[:, None] * (logprobs + entropy[:, None])
    if grad_divergence is not None:
        total = total + (grad_divergence * slope_sum)[:, None]
        own = ctx.slopes.take(part, lambda: ctx.teacher.compare(logprobs, part)[1])
    result = exp(logprobs).mul_(-total)
    if grad_logprobs is not None:
        inside, column = _within(ids, part)
        result.scatter_add_(1, column, grad_logprobs * inside)
    return result if own is None else result.addcmul_(own, grad_divergence[:, None])
