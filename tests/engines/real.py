"""Where the real engines are: in the environments that `make test-engines` makes, or in $TREADLE_TEST_ENGINES."""

import os
from pathlib import Path

import pytest

from tests.conftest import ROOT

SERVERS = [pytest.param(name, marks=pytest.mark.engines) for name in ("sglang", "vllm")]
SAMPLING_DEFAULTS = {"temperature": 0.1, "top_k": 1, "top_p": 0.1, "min_p": 0.9, "repetition_penalty": 2.0}
WIDE_HEADS = {"head_dim": 32}  # The narrowest that vLLM takes.


def launching(engine, role="rollout"):
    folder = Path(os.environ.get("TREADLE_TEST_ENGINES") or ROOT / ".engines")
    return [] if engine == "builtin" else [f"{role}.engine={engine}", f"{role}.python={folder / engine}"]
