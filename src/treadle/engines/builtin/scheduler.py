"""Continuous batching: who runs in each pass. Samples join when there is room, and leave as soon as they end."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from treadle.engines.builtin.sampler import SampledTokens
from treadle.engines.sample import Detokenize, Sample
from treadle.records import FinishReason


class Limits(NamedTuple):
    cache_tokens: int
    running: int  # Samples at once.
    longest: int  # Tokens in a request, context included.
    keeps_memory: bool = False  # Whether the cache's memory may stay while it is empty.


class ModelRunner(Protocol):
    """Runs the model, and owns the cache."""

    def admit(self, sample: Sample) -> bool:
        """Make a place for a sample in the next pass, if there is room."""

    def overfull(self) -> bool:
        """Whether the samples that were admitted lack the room for another token each."""

    def advance(self, samples: Sequence[Sample]) -> SampledTokens:
        """Run a pass for all the samples that were admitted. It may return the tokens of the pass before."""

    def release(self, sample: Sample) -> None: ...

    def clear(self) -> None:
        """Release every sample, and empty the cache."""


class Scheduler:
    def __init__(
        self, make_runner: Callable[[int], ModelRunner], longest: int, detokenize: Detokenize, max_running: int
    ) -> None:
        """`make_runner` is given the most tokens in a request."""
        self._make_runner = make_runner
        self._sized_for = self._longest = longest
        self.runner = make_runner(longest)
        self._detokenize = detokenize
        self._max_running = max_running
        self._waiting: deque[Sample] = deque()
        self._running: list[Sample] = []

    def add(self, sample: Sample) -> None:
        self._waiting.append(sample)
        self._longest = max(self._longest, len(sample.request.context) + sample.request.max_tokens)

    def remove(self, sample: Sample) -> None:
        if sample in self._running:
            self._running.remove(sample)
            self.runner.release(sample)
        else:
            self._waiting.remove(sample)

    def flush(self) -> None:
        """Empty the cache. Running samples keep their tokens, and are computed again."""
        self._waiting.extendleft(reversed(self._running))
        self._running = []
        self.runner.clear()

    def reset(self) -> None:
        """Forget every sample too."""
        self.flush()
        self._waiting.clear()

    @torch.inference_mode()
    def step(self, version: int) -> list[tuple[Sample, FinishReason]]:
        """One more pass. Returns the samples that have ended."""
        self._schedule()
        ended = []
        for sample, token, logprob in zip(*self.runner.advance(self._running), strict=True):
            if reason := sample.add(token, logprob, version, self._detokenize):
                ended.append((sample, reason))
        for sample, _ in ended:
            self.remove(sample)
        return ended

    def _schedule(self) -> None:
        if self._longest > self._sized_for:
            self.flush()
            self._sized_for = self._longest
            self.runner = self._make_runner(self._longest)
        # The newest gives way, so the oldest always finishes: any one request fits in the cache.
        while self.runner.overfull():
            self._waiting.appendleft(self._running.pop())
            self.runner.release(self._waiting[0])
        while self._waiting and len(self._running) < self._max_running and self.runner.admit(self._waiting[0]):
            self._running.append(self._waiting.popleft())
