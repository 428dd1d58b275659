"""An update within a device's memory: what it keeps, what it offloads, and what it does when that runs out."""

import numpy as np
import pytest
import torch

from tests import tiny
from tests.trainer.test_equivalence import TURNS, WEIGHTS, rank_of
from treadle import RunError
from treadle.accelerator import transfers
from treadle.config.roles import TrainConfig
from treadle.records import Batch
from treadle.trainer.backend import token_bytes

BATCH = Batch(TURNS, {"weight": WEIGHTS})


def updated(rank, steps=2):
    updates = [rank.update(BATCH, lambda scores, _: scores.logprob, step) for step in range(1, steps + 1)]
    return [(it.loss, it.grad_norm, it.scores.logprob) for it in updates], dict(rank.stream())


def run_out(rank, when):
    """Halfway through a backward pass, so that part of a gradient is left behind. It spares the very first."""
    passes = []

    def fail(gradient):
        passes.append(gradient.shape[1])
        if len(passes) > 1 and when(gradient.shape[1]):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def watch(module, inputs, output):
        if output.requires_grad:
            output.register_hook(fail)

    rank.policy.model.model.layers[0].register_forward_hook(watch)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_update_that_runs_out_of_memory_is_redone_in_smaller_pieces(model_of, precision, caplog):
    ours, small = (rank_of(model_of("qwen3"), f"train.micro_batch_tokens={n}", precision=precision) for n in (72, 36))
    run_out(ours, lambda tokens: not caplog.text or tokens > 36)
    torch.testing.assert_close(updated(ours), updated(small), atol=0, rtol=0)
    assert caplog.messages == [
        "A pass ran out of memory. Its batch is redone with train.micro_batch_tokens=36, which changes no result."
    ]


def test_then_it_recomputes_and_at_last_says_what_does_not_fit(model_of, caplog):
    ours, whole = rank_of(model_of("qwen3")), rank_of(model_of("qwen3"))
    updated(whole, 1), run_out(ours, lambda _: ours.scorer.backend.can_recompute), updated(ours, 1)
    torch.testing.assert_close(updated(ours), updated(whole), atol=1e-4, rtol=1e-4)
    assert "train.activation_checkpointing=true" in caplog.messages[-1]
    run_out(ours, lambda _: True)
    with pytest.raises(RunError, match="One sample of 34 tokens does not fit in memory"):
        updated(ours)


def test_scoring_is_redone_too(model_of):
    def limit(module, inputs):
        if inputs[0].shape[1] > 40:
            raise torch.OutOfMemoryError

    rank = rank_of(model_of("llama"))
    expected = rank.score(TURNS).logprob
    rank.policy.model.model.norm.register_forward_pre_hook(limit)
    np.testing.assert_allclose(rank.score(TURNS).logprob, expected, atol=1e-5)


@pytest.mark.gpu
def test_a_gpu_that_really_runs_out(tmp_path, caplog):
    model = tiny.save_model(tmp_path, "llama", intermediate_size=1 << 15)
    turns = tuple(tiny.turn([3 + n], [5] * 200) for n in range(40))
    batch = Batch(turns, {"weight": np.full(8000, 1e-3, np.float32)})
    expected = rank_of(model, precision="fp32").update(batch, lambda scores, _: scores.logprob, 1).grad_norm
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((2 << 30) / torch.cuda.mem_get_info()[1])
    try:
        update = rank_of(model, precision="fp32").update(batch, lambda scores, _: scores.logprob, 1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert update.grad_norm == pytest.approx(expected, rel=1e-3) and "ran out of memory" in caplog.text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_offloaded_optimizer_is_away_during_the_passes_and_changes_no_bit(model_of, device, monkeypatch):
    monkeypatch.setenv("TREADLE_REHEARSE", "1")
    ours, resident = (rank_of(model_of("qwen3"), f"train.offload={it}", precision="bf16") for it in ("true", "false"))
    held = []

    def weigh(*_):
        held.append(sum(tensor.untyped_storage().nbytes() for tensor in ours.optimizer.state()))

    ours.policy.model.register_forward_hook(weigh)
    torch.testing.assert_close(updated(ours), updated(resident), atol=0, rtol=0)
    weigh()
    assert held == [0, 0, 0]


def test_offloaded_tensors_share_one_buffer_of_their_own_size(monkeypatch):
    monkeypatch.setenv("TREADLE_REHEARSE", "1")
    sizes, make = [], transfers.SharedBuffer
    monkeypatch.setattr(transfers, "SharedBuffer", lambda size, device: sizes.append(size) or make(size, device))
    tensors, away = [torch.rand(64 * 17), torch.rand(64 * 33)], transfers.Offload(keep=True)
    for _ in range(2):
        expected = [tensor.add_(1).clone() for tensor in tensors]
        away.release([*tensors, tensors[0][5:]])
        away.release(tensors)
        away.restore()
        torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
    assert sizes == [256 * 50]


@pytest.mark.parametrize("settings", [[], ["train.lora={}"]])
@pytest.mark.parametrize(("width", "heads", "mlp"), [(128, 4, 384), (64, 8, 192), (80, 8, 304)])  # Qwen3's proportions.
def test_the_estimate_of_a_tokens_activations_against_what_autograd_keeps(tmp_path, width, heads, mlp, settings):
    shape = {"hidden_size": width, "num_attention_heads": heads, "head_dim": 16, "intermediate_size": mlp}
    rank = rank_of(tiny.save_model(tmp_path, "qwen3", **shape, num_hidden_layers=8), *settings, precision="bf16")

    def kept(tokens):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            batch = Batch((tiny.turn([5], [6] * tokens),), {"weight": np.ones(tokens, np.float32)})
            rank.backward(batch, lambda scores, _: scores.logprob)
        return sum(storages.values())

    train = TrainConfig(lora={} if settings else None)
    assert token_bytes(train, rank.policy.model.config, 2) == pytest.approx((kept(40) - kept(20)) / 20, rel=0.2)
