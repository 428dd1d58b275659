"""Loss scaling, which keeps small gradients inside fp16's range.

The scale comes from the batch and is never carried over, so a checkpoint needs nothing more. An update that overflows
is redone with a smaller one, and not skipped.
"""

import logging
import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

HEAVIEST = -2  # The heaviest token's weight starts near two to this power.
BACKOFF, TRIES = 4, 5  # The bits that each further try gives up.
_BIAS = 200  # Makes every exponent of a weight positive, and so more than that of a rank with no tokens.


def loss_scales(weights: NDArray[np.float32], most: Callable[[int], int]) -> Iterator[float]:
    """Powers of two to try in turn. `most` is the maximum over all ranks, which thus agree."""
    heaviest = float(np.abs(weights).max(initial=0))
    biased = most(math.frexp(heaviest)[1] + _BIAS if heaviest else 0)
    first = HEAVIEST - (biased - _BIAS) if biased else 0
    for attempt in range(TRIES):
        if attempt:
            log.warning("A gradient overflowed fp16, and its update is redone with a smaller loss scale.")
        yield 2.0 ** (first - BACKOFF * attempt)
