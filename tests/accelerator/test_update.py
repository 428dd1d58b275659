"""What makes an update fast and repeatable on a GPU, as far as a CPU can show it."""

import functools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.accelerator import devices
from tests.trainer.test_equivalence import TURNS, WEIGHTS, assert_equals_stock, rank_of
from treadle.accelerator import attention, device
from treadle.accelerator.repeatable import Gather, insist, repeatable
from treadle.algorithms.grpo import Algorithm
from treadle.algorithms.updates import _given_old
from treadle.config import load_config
from treadle.records import Batch

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def grpo_update(model, *overrides):
    rank = rank_of(model, "train.micro_batch_tokens=40", *overrides)
    config = load_config({"model": model, "data": {"train": "unread"}, "rewards": "f1"}, overrides)
    turn = np.repeat(np.arange(len(TURNS)), [len(it.ids) for it in TURNS])
    batch = Batch(TURNS, {"weight": WEIGHTS, "advantage": WEIGHTS, "turn": turn})
    return functools.partial(rank.update, batch, functools.partial(_given_old, Algorithm(config).loss), 1)


@pytest.mark.parametrize(
    "settings", [["precision=bf16"], ["algorithm.loss=gspo", "train.activation_checkpointing=true"]]
)
def test_the_host_waits_once_in_an_update_of_several_micro_batches(model_of, settings):
    pytest.importorskip("triton")
    update = grpo_update(model_of("qwen3"), *settings)
    with devices.counted_waits() as waits:
        update()
    assert len(waits) == 1


@pytest.mark.gpu
def test_cuda_reports_one_wait_too(model_of):
    (update := grpo_update(model_of("qwen3"), "algorithm.loss=gspo"))()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            update()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(waits := [(it.filename, it.lineno) for it in caught if "synchronizing CUDA" in str(it.message)]) == 1, (
        waits
    )


@DEVICES
def test_the_gradients_of_a_row_that_is_gathered_many_times_add_up_in_fp32(device):
    source = torch.zeros(5, 2, 3, dtype=torch.bfloat16, device=device, requires_grad=True)
    Gather(np.array([3, *[1] * 1024, 3]), torch.device(device))(source).sum().backward()
    assert source.grad[:, 0, 0].tolist() == [0, 1024, 0, 2, 0]  # Adding in bf16 stops at 256.


def test_attention_alone_runs_its_backward_pass_in_strict_mode():
    seen = []

    class Step(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, grad: seen.append(torch.get_deterministic_debug_mode()) or grad)

    with repeatable():
        Step.apply(insist(Step.apply(Step.apply(torch.ones((), requires_grad=True))))).backward()
    assert [*seen, torch.get_deterministic_debug_mode()] == [1, 2, 1, 0]


def test_off_a_cpu_the_corner_of_a_mask_is_aligned(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda query, key, value, mask, **_: mask)
    heads, corner = torch.empty(1, 2, 5, 8, device="meta"), torch.empty(9, 37, device="meta")[-5:, -21:]
    mask = attention.fused_attention(heads, heads, heads, corner, 1.0)
    assert (mask.shape, mask.storage_offset(), mask.stride()) == ((5, 21), 0, (32, 1))


def test_a_gpu_does_not_attend_with_cudnn(monkeypatch):
    monkeypatch.setattr(device, "pick_device", lambda: torch.device("cuda", 0))
    torch.backends.cuda.enable_cudnn_sdp(True)
    device.prepare_device()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_compiled_layers_give_the_stock_gradient_and_compile_once_for_all_lengths(model_of, device, caplog):
    torch.compiler.reset()
    assert_equals_stock(model_of("qwen3"), compile=True, activation_checkpointing=True, micro_batch_tokens=40)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equals_stock(model_of("qwen3"), compile=True, micro_batch_tokens=70)
    assert "torch.compile" not in caplog.text


@pytest.mark.parametrize("fault", ["does not build", "has a wrong gradient"])
def test_compiled_layers_that_fail_are_dropped(model_of, fault, monkeypatch, caplog):
    def miscompiled(forward, hidden, **options):
        if fault == "does not build":
            raise RuntimeError("no C compiler")
        return forward(2 * hidden - hidden.detach(), **options)

    monkeypatch.setattr(torch, "compile", lambda forward, **_: functools.partial(miscompiled, forward))
    assert_equals_stock(model_of("qwen3"), compile=True, activation_checkpointing=True)
    assert caplog.text.count("without torch.compile") == 1
    assert ("no C compiler" if fault == "does not build" else "from the reference") in caplog.text
