"""A quantised base, against bitsandbytes' own layers under stock peft, and against its own export."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import treadle
from tests import tiny, tiny_vision
from tests.launch.test_train import again, weights
from tests.model.test_lora import BATCH, EXPERTS, LORA, logprob, logprobs_of, trained
from tests.model.test_vision import batch_of
from tests.trainer.test_equivalence import TURNS, WEIGHTS, rank_of, relative_error
from treadle.config import load_config
from treadle.config.roles import RolloutConfig
from treadle.doctor import checks, runner
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.engines.builtin.paged import PagedRunner
from treadle.launch.export import export
from treadle.launch.plan import make_plan
from treadle.model.quantize import rounded
from treadle.records import Request
from treadle.system.files import write_files

pytest.importorskip("bitsandbytes")
SLOW = pytest.mark.slow


def test_four_bits_are_stock_qlora(config, model_of, tmp_path):
    rank, description = trained(config, model_of("qwen3"), "train.quantize=4", "algorithm.kl=0.1")
    write_files(tmp_path, description)
    rank.export(tmp_path, True)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(model_of("qwen3"), quantization_config=nf4, dtype=torch.float32)
    base.train()  # Otherwise, on some CPUs, it repacks its weights for a kernel in bf16.
    np.testing.assert_allclose(rank.frozen["reference"].score(TURNS).logprob, logprobs_of(base).detach(), atol=1e-4)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True).train()

    _, scores = rank.backward(BATCH, logprob)()

    (expected := logprobs_of(theirs)).backward(torch.from_numpy(WEIGHTS))
    np.testing.assert_allclose(scores.logprob, expected.detach(), atol=1e-4)
    gradients = {name.replace(".default", ""): p.grad for name, p in theirs.named_parameters() if p.requires_grad}
    assert relative_error({name: m.grad for name, m in rank.optimizer.masters.items()}, gradients) < 1e-4


@pytest.mark.parametrize(("bits", "limit"), [(4, 0.1), (8, 0.007)])
def test_the_error_of_a_weight_and_a_block_of_zeros(bits, limit):
    weight = torch.randn(3, 64, 96, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    found = rounded(weight, bits)
    assert 0 < (found - weight).norm() / weight.norm() < limit and not found[0].any()


@pytest.mark.parametrize(
    ("family", "bits", "more"),
    [
        ("qwen3_moe", 4, [EXPERTS]),
        ("gpt2", 8, []),
        pytest.param("gpt_oss", 8, [EXPERTS, "train.activation_checkpointing=true"], marks=SLOW),
        pytest.param("qwen3_next", 4, [], marks=SLOW),
        pytest.param("bloom", 4, [], marks=SLOW),
    ],
)
def test_gradients_are_those_on_a_plain_base_of_the_rounded_weights(config, model_of, family, bits, more, tmp_path):
    config |= {"model": model_of(family), "steps": 1, "optimizer": {"lr": 1e-30}}
    base = again(config, "base", LORA, f"train.quantize={bits}", *more).model_dir
    ours, _ = trained(config, model_of(family), f"train.quantize={bits}", "optimizer.eps=1e-2", *more)
    plain, _ = trained(config, str(base), "optimizer.eps=1e-2", *more)
    for rank in (ours, plain):
        rank.backward(BATCH, logprob)
    gradients = [{name: it.grad for name, it in rank.optimizer.masters.items()} for rank in (ours, plain)]
    assert relative_error(*gradients) < 1e-4
    torch.testing.assert_close(dict(ours.stream()), dict(plain.stream()), atol=1e-4, rtol=0)


@SLOW
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("qwen3_moe", ["train.quantize=4", EXPERTS]),
        ("llama", ["train.quantize=8", "precision=bf16"]),
        ("qwen3_moe", [EXPERTS]),
    ],
)
def test_a_run_samples_from_what_trains_resumes_and_exports_it(resumable, model_of, family, more, tmp_path):
    options = [f"model={model_of(family)}", LORA, *more]
    whole = again(resumable, "whole", *options, "steps=3")
    again(resumable, "parts", *options, "steps=2")
    resumed = again(resumable, "parts", *options, "steps=3")
    assert max(line["logprob_gap"] for line in whole.metrics) < (0.05 if "precision=bf16" in more else 1e-5)
    torch.testing.assert_close(weights(resumed.model_dir), weights(whole.model_dir), atol=0, rtol=0)
    export(whole.output_dir, None, tmp_path / "merged")
    export(whole.output_dir, None, tmp_path / "adapter", adapter=True)
    torch.testing.assert_close(weights(tmp_path / "merged"), weights(whole.model_dir), atol=0, rtol=0)
    ours, runs = (it / "adapter" for it in (tmp_path, whole.output_dir))
    torch.testing.assert_close(*(load_file(it / "adapter_model.safetensors") for it in (ours, runs)), atol=0, rtol=0)
    assert (ours / "adapter_config.json").read_text() == (runs / "adapter_config.json").read_text()
    if "precision=bf16" not in more:
        stock = tiny.stock(whole.model_dir)
        rank = rank_of(model_of(family), *options)
        assert rank.load(whole.output_dir / "checkpoints/step-000003") is None
        np.testing.assert_allclose(rank.score(TURNS).logprob, logprobs_of(stock).detach(), atol=1e-4)


@SLOW
def test_the_paged_runners_fused_kernels_read_the_computed_weights(config, model_of, kernel_device, caplog):
    rank, _ = trained(config, model_of("qwen3_moe"), "train.quantize=4", EXPERTS, "precision=fp32")
    engine = BuiltinEngine(rank.policy, str, RolloutConfig(max_running=2), 32, ThreadPoolExecutor(1))
    turn = asyncio.run(engine.generate(Request("0", (5, 6, 7), 0, 4)))
    assert isinstance(engine.runner, PagedRunner) and not caplog.messages
    np.testing.assert_allclose(turn.logprobs, rank.score([turn]).logprob, atol=1e-4)


@SLOW
def test_images_on_a_quantised_base(model_of, tmp_path):
    folder = model_of("qwen3_5_moe")
    rank, batch = (
        rank_of(folder, EXPERTS, "train.quantize=4", "train.vision=train", "optimizer.lr=0.01"),
        batch_of(folder),
    )
    rank.update(batch, logprob, 1)
    tiny_vision.save_model(tmp_path, "qwen3_5_moe")
    rank.export(tmp_path)
    stock = tiny_vision.stock(tmp_path)
    expected = torch.cat([tiny_vision.stock_logprobs(stock, turn.context, turn.ids) for turn in batch.turns])
    np.testing.assert_allclose(rank.score(batch.turns).logprob, expected.detach(), atol=2e-4)


@pytest.mark.parametrize(("bits", "share"), [(4, 4.5 / 32), (8, 8.5 / 32)])
def test_the_bytes_shrink_as_the_plan_says_and_no_decoded_weight_is_kept(config, model_of, bits, share):
    config = load_config(config, [f"model={model_of('qwen3_moe')}", LORA, EXPERTS, f"train.quantize={bits}"])
    rank = rank_of(config.model, train=config.train.model_dump())
    held = dict(rank.policy.model.named_parameters())
    plain = {name: it for name, it in weights(config.model).items() if name.endswith("proj.weight")}
    assert sum(it.nbytes for it in held.values() if it.dtype == torch.uint8) == share * sum(
        it.nbytes for it in plain.values()
    )
    planned = make_plan(config)["memory"]["train"]["training"]["weights"]
    assert planned == sum(it.untyped_storage().nbytes() for it in held.values())
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it.shape) or it, lambda it: it):
        rank.backward(BATCH, logprob)
    assert saved and not {(32, 32), (16, 32), (32, 16)} & {tuple(shape[-2:]) for shape in saved if len(shape) < 4}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.lora=null", "needs train.lora"),
        ("train.quantize=3", "4"),
        ("train.backend=megatron", "does not work with train.backend: megatron"),
        ("train.devices=2 train.tensor=2", "does not work with train.tensor above 1"),
        ("train.devices=2 train.expert=2", "does not work with train.expert above 1"),
        ("train.compile=true", "does not work with train.compile"),
        ("teacher.model=MODEL teacher.devices=1", "replicas would score the unrounded one"),
    ],
)
def test_what_it_does_not_work_with_is_refused(config, overrides, message):
    overrides = overrides.replace("MODEL", config["model"]).split()
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(config | {"train": {"lora": {}, "quantize": 4}}, overrides)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8])
def test_on_a_gpu(config, model_of, bits, tmp_path):
    verdict = runner.judge("", checks.CHECKS[f"a base in {bits} bits"], tmp_path)
    assert verdict.status == "passed", verdict.detail
    options = [f"model={model_of('qwen3_moe')}", EXPERTS, f"train.quantize={bits}", "train.offload=true"]
    assert all(it["logprob_gap"] < 0.1 and it["grad_norm"] > 0 for it in again(config, "run", *options).metrics)
