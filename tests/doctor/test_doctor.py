import json
import os
import subprocess
import sys

import pytest
import torch

from tests.conftest import ROOT
from treadle import InputError
from treadle.doctor import checks, runner


def test_it_goes_on_past_every_kind_of_failure(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setattr(runner, "SECONDS", 4)
    found = {it.name: (it.status, it.detail) for it in runner.run_checks(module="tests.doctor.faulty")}
    assert found.pop("raises")[1].endswith("ZeroDivisionError: division by zero")
    assert found == {
        "right": ("passed", "the error is 0.1"),
        "wrong": ("failed", "the error is nan, and rounding explains 1"),
        "dies": ("failed", "The worker died, with exit status 137.\nlast words"),
        "hangs": ("failed", "The worker gave no answer within 4 seconds, and was killed."),
        "falls back": ("failed", "No kernel."),
        "skips": ("skipped", "it lacks something"),
    }
    with pytest.raises(InputError, match="no check has nothing in its name"):
        list(runner.run_checks(["nothing"], "tests.doctor.faulty"))
    (verdict,) = runner.run_checks(module="tests.doctor.absent")
    assert verdict.status == "failed" and "No module named" in verdict.detail


@pytest.mark.slow
def test_the_command_prints_json_and_exits_with_1_on_a_failure(monkeypatch):
    monkeypatch.setenv("TREADLE_MATMUL", "abacus")
    command = [sys.executable, "-m", "treadle", "doctor", "--json", "--only", "matmul", "--only", "ipc"]
    done = subprocess.run(command, capture_output=True, text=True)
    matmul, ipc = json.loads(done.stdout)["checks"]
    assert done.returncode == 1 and matmul["status"] == "failed" and "`abacus`" in matmul["detail"]
    assert ipc == {"name": "CUDA IPC", "status": "skipped", "detail": "there is no GPU"}


@pytest.mark.slow
def test_a_sound_cpu_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    verdicts = [runner.judge(name, check, tmp_path) for name, check in checks.CHECKS.items()]
    assert [it for it in verdicts if it.status == "failed"] == []
    assert {"a whole run", "gradients of gpt_oss in bf16"} < {it.name for it in verdicts if it.status == "passed"}


@pytest.mark.gpu
def test_cuda_ipc_works_with_expandable_segments(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert [(it.status, it.detail) for it in runner.run_checks(["ipc"])] == [
        ("passed", "another process read the buffer")
    ]


def test_a_wrong_attention_kernel_fails_it(tmp_path, monkeypatch):
    right = torch.nn.functional.scaled_dot_product_attention

    def wrong_past_64_keys(query, key, *others, **options):
        return right(query, key, *others, **options) * (1 if key.shape[2] < 64 else 0.9)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", wrong_past_64_keys)
    for name in ("decoding of qwen3 in fp32", "gradients of qwen3 in fp32"):
        assert "rounding explains" in runner.judge(name, checks.CHECKS[name], tmp_path).detail


@pytest.mark.slow
@pytest.mark.parametrize("name", list(checks.CHECKS)[list(checks.CHECKS).index("NCCL and sleep") :])
def test_the_checks_of_several_gpus_pass_on_gloo(cluster, name, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_devices", lambda least: 2)
    verdict = runner.judge(name, checks.CHECKS[name], tmp_path)
    assert verdict.status == "passed", verdict.detail
