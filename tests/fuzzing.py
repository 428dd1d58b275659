"""A fuzz test tries a few seeded inputs in `make test`, and many new ones in `make fuzz`."""

import os

import pytest
from hypothesis import HealthCheck, given, settings

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))


def fuzz(*strategies, quick=100):
    chosen = settings(
        max_examples=EXAMPLES or quick,
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: pytest.mark.fuzz(chosen(given(*strategies)(test)))
