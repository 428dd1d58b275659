"""What differs between the releases of Triton that come with the supported releases of torch."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl


def _interpreted_steps(start: Any, end: Any, step: int) -> Iterator[Any]:
    while start < end:
        yield start
        start = start + step


# `range`, for bounds that are known only when a kernel runs. Triton 3.6 cannot interpret those with NumPy 2.4 or later.
steps = _interpreted_steps if triton.knobs.runtime.interpret else tl.range
