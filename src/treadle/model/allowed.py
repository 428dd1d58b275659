"""The ids that a grammar allowed at each of P tokens, applied to logits in the engine and the trainer alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from treadle.accelerator.transfers import upload

FORBIDDEN = -1e4  # A logit whose probability is exactly 0, and that is finite, so that 0 times it is 0 too.


@dataclass(frozen=True)
class Allowed:
    # [U, bytes] The distinct ones, then a byte for all the ids past their end. The first is of no grammar.
    masks: Tensor
    rows: Tensor  # [P] Which is each token's.

    @classmethod
    def of(cls, masks: Sequence[bytes | None], device: torch.device) -> "Allowed | None":
        """From masks as in `Turn.allowed`. None if they forbid nothing."""
        numbers = {mask: number for number, mask in enumerate(dict.fromkeys([None, *masks]))}
        if len(numbers) == 1:
            return None
        distinct = [mask + b"\0" for mask in numbers if mask]
        table = np.frombuffer(bytearray().join([b"\xff" * len(distinct[0]), *distinct]), np.uint8)
        rows = np.array([numbers[mask] for mask in masks], np.int64)
        return cls(upload(table.reshape(len(numbers), -1), device), upload(rows, device))

    def restrict(self, logits: Tensor, first: int = 0) -> Tensor:
        """In place, for [P, C] logits of the ids from `first` on."""
        ids = torch.arange(first, first + logits.shape[1], device=logits.device)
        packed = self.masks[:, (ids // 8).clamp(max=self.masks.shape[1] - 1)]
        forbidden = (packed >> (ids % 8).to(torch.uint8)) & 1 == 0
        return logits.masked_fill_(forbidden[self.rows], FORBIDDEN)
