import functools
import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import treadle
from tests import tiny, tiny_vision
from tests.accelerator import devices
from treadle.accelerator import graphs
from treadle.compat.bitsandbytes import import_offline

ROOT = Path(__file__).parent.parent

import_offline()  # Before a test's own import of peft.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The files that start Ray or whole processes go first, so that no worker is left with a long one at the end."""
    slowest = ("launch", "trainer", "cli", "doctor", "runtime", "engines", "weight_sync", "rollout", "gateway")
    items.sort(key=lambda item: item.path.parent.name not in slowest)


def pytest_collection_finish():
    gc.freeze()  # Each run ends with a collection, which would search all the libraries' objects.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    """Only the tests marked `gpu` see one."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def without_vendors(monkeypatch):
    """No client finds a real key or address in the shell's variables."""
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request, monkeypatch):
    """Where Triton's kernels run, which the test then uses with graphs: on a GPU, or else in the interpreter."""
    if not pytest.importorskip("triton").knobs.runtime.interpret and request.param == "cpu":
        pytest.skip("Triton cannot interpret and compile in one process")
    monkeypatch.setenv("TREADLE_KERNELS", "triton")
    if request.param == "cpu":
        monkeypatch.setattr(graphs, "available", lambda _: True)
        monkeypatch.setattr(graphs.GraphRecorder, "record", devices.record)
    return torch.device(request.param)


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a family's tiny model."""

    def save(family):
        return (tiny_vision if family in tiny_vision.SHAPES else tiny).save_model(
            tmp_path_factory.mktemp(family), family
        )

    return functools.cache(save)


@pytest.fixture
def config(base_config):
    return base_config


@pytest.fixture
def resumable(base_config):
    """Four rows, two a step, with checkpoints."""
    data = tiny.write_rows(Path(base_config["data"]["train"]), [{"question": f"Why {n}?"} for n in range(4)])
    return base_config | {
        "steps": 4,
        "data": {"train": data, "eval": data},
        "batch": {"prompts": 2, "samples": 4},
        "optimizer": {"lr": 1e-2, "eps": 1e-5},
        "checkpoint": {},
        "log": {"samples": "all"},
    }


@pytest.fixture
def base_config(model_of, tmp_path):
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
        "checkpoint": {"keep": 0},
    }


@pytest.fixture(scope="module")
def cluster():
    """A private Ray, which runs in the module share. Its workers are as strict as a GPU, and can import the tests."""
    pytest.importorskip("ray")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_REHEARSE", "1")
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.delenv("RAY_ADDRESS", raising=False)
        with treadle.Cluster(device="cpu") as cluster:
            yield cluster
