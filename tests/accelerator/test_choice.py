import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from treadle import InputError
from treadle.accelerator import choice, transfers

CPU, GPU = torch.device("cpu"), torch.device("cuda")
HERE = Path(__file__).parent
SHARED_MEMORY = 99 << 10  # Of a block, on the smallest of those GPUs' families.


@pytest.mark.parametrize(
    ("forced", "interpreted", "device", "dtype", "expected"),
    [
        ("", "0", CPU, torch.float32, False),
        ("", "1", CPU, torch.float32, False),
        ("", "0", GPU, torch.bfloat16, True),
        ("torch", "0", GPU, torch.bfloat16, False),
        ("triton", "1", CPU, torch.float32, True),
        ("triton", "0", CPU, torch.float32, "Set TRITON_INTERPRET=1"),
        ("triton", "1", CPU, torch.bfloat16, "has no bf16"),
        ("", "1", GPU, torch.float32, "is for a CPU"),
        ("cuda", "0", CPU, torch.float32, "should be triton or torch"),
    ],
)
def test_which_kernels_run(forced, interpreted, device, dtype, expected, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TREADLE_KERNELS", forced)
    monkeypatch.setenv("TRITON_INTERPRET", interpreted)
    if isinstance(expected, bool):
        assert choice.use_triton(device, dtype) is expected
    else:
        with pytest.raises(InputError, match=expected):
            choice.use_triton(device, dtype)


def test_triton_is_not_required(monkeypatch, caplog):
    assert all("extra ==" in line for line in importlib.metadata.requires("treadle") if "triton" in line)
    monkeypatch.setattr(choice.importlib.util, "find_spec", lambda _: None)
    assert not choice.use_triton(GPU, torch.bfloat16) and "Triton is not installed" in caplog.text
    monkeypatch.setenv("TREADLE_KERNELS", "triton")
    with pytest.raises(InputError, match="pip install triton"):
        choice.use_triton(CPU, torch.float32)


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        (90, "bfloat16"),
        *(pytest.param(*it, marks=pytest.mark.slow) for it in [(80, "bfloat16"), (100, "bfloat16"), (90, "float32")]),
        pytest.param("gfx942", "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_compiles(capability, dtype, tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, HERE / "compile_kernels.py", str(capability), dtype]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    sources = "".join(path.read_text() for path in Path(choice.__file__).parent.glob("kernels/*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"^ +(_\w+)\[", sources, re.MULTILINE))
    shared = 64 << 10 if capability == "gfx942" else SHARED_MEMORY
    assert [kernel for kernel in kernels if kernel["shared"] > shared or not kernel["wide"]] == []


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_a_buffer_for_another_process_is_made_with_expandable_segments_off(variable, monkeypatch):
    events, settings = [], "max_split_size_mb:512,expandable_segments:True"
    monkeypatch.setenv(variable, settings)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", events.append)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: events.append("allocated"))
    transfers.shareable(8, device=GPU)
    assert events == ["max_split_size_mb:512,expandable_segments:False", "allocated", settings]
