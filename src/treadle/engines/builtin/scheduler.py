"""Continuous batching: who runs in each pass. Samples join when there is room, and leave as soon as they end."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from treadle.engines.builtin.sampler import draw, likeliest
from treadle.engines.sample import Detokenize, Sample
from treadle.records import FinishReason


class Decoder(Protocol):
    """Runs the model, and owns the cache."""

    def admit(self, sample: Sample) -> bool:
        """Make a place for a sample in the next pass, if there is room."""

    def overfull(self) -> bool:
        """Whether the samples that were admitted lack the room for another token each."""

    def logits(self, samples: Sequence[Sample]) -> Tensor:
        """Of the next token, for all the samples that were admitted."""

    def release(self, sample: Sample) -> None: ...

    def clear(self) -> None:
        """Release every sample, and all memory."""


class Scheduler:
    def __init__(self, decoder: Decoder, detokenize: Detokenize, max_running: int) -> None:
        self._decoder = decoder
        self._detokenize = detokenize
        self._max_running = max_running
        self._waiting: deque[Sample] = deque()
        self._running: list[Sample] = []

    def add(self, sample: Sample) -> None:
        self._waiting.append(sample)

    def remove(self, sample: Sample) -> None:
        if sample in self._running:
            self._running.remove(sample)
            self._decoder.release(sample)
        else:
            self._waiting.remove(sample)

    def flush(self) -> None:
        """Empty the cache. Running samples keep their tokens, and are computed again."""
        self._waiting.extendleft(reversed(self._running))
        self._running = []
        self._decoder.clear()

    def reset(self) -> None:
        """Forget every sample too."""
        self.flush()
        self._waiting.clear()

    @torch.inference_mode()
    def step(self, version: int) -> list[tuple[Sample, FinishReason]]:
        """One more token for each running sample. Returns those that it ended."""
        self._schedule()
        running = self._running
        logits = self._decoder.logits(running)
        tokens, logprobs = draw(logits, [s.request for s in running], [len(s.ids) for s in running])
        for row, (sample, token, logprob) in enumerate(zip(running, tokens, logprobs, strict=True)):
            sample.add(token, logprob, version)
            if sample.request.alternatives:
                sample.alternatives.append(likeliest(logits[row], sample.request))
        ended = [(sample, reason) for sample in running if (reason := sample.finish_reason(self._detokenize))]
        for sample, _ in ended:
            self.remove(sample)
        return ended

    def _schedule(self) -> None:
        # The newest gives way, so the oldest always finishes: any one request fits in the cache.
        while self._decoder.overfull():
            self._waiting.appendleft(self._running.pop())
            self._decoder.release(self._waiting[0])
        while self._waiting and len(self._running) < self._max_running and self._decoder.admit(self._waiting[0]):
            self._running.append(self._waiting.popleft())
