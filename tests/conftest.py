import functools

import pytest
import torch
from hypothesis import settings

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    """Only the tests marked `gpu` see one."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a family's tiny model."""
    return functools.cache(lambda family: tiny.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def config(model_of, tmp_path):
    """A run that takes about a second. Its reward is the share of ASCII in the completion."""
    rows = [{"question": f"What is {n} + {n * n}?", "answer": n + n * n} for n in range(10)]
    return {
        "model": model_of("llama"),
        "output_dir": str(tmp_path / "run"),
        "steps": 3,
        "data": {"train": tiny.write_rows(tmp_path / "train.jsonl", rows)},
        "rewards": [lambda completion: sum(map(str.isascii, completion)) / max(len(completion), 1)],
        "batch": {"prompts": 3, "samples": 4},
        "sampling": {"max_tokens": 8},
        "optimizer": {"lr": 1e-3},
    }
