"""Whole runs, from Python."""

import asyncio
import json
import threading
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import treadle
from tests import tiny
from tests.processes import descendants
from treadle.launch import training


def rows(result, log):
    return tiny.read_rows(result.output_dir / f"{log}.jsonl")


def again(config, name, *overrides):
    return treadle.train(config | {"output_dir": f"{config['output_dir']}-{name}"}, ["log.samples=all", *overrides])


def untimed(result):
    return [{key: value for key, value in line.items() if "seconds" not in key} for line in result.metrics]


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns_and_the_saved_model_is_the_trained_one(config, device, precision):
    held_out = [f"data.eval={config['data']['train']}", "eval.temperature=1", f"precision={precision}"]
    result = treadle.train(config, ["steps=25", "optimizer.lr=1e-2", *held_out])
    before, after = result.evals
    assert before["reward"] < 0.6 and after["reward"] > 0.9
    assert json.loads((result.output_dir / "run.json").read_text())["device"] == device
    assert treadle.evaluate(config | {"model": result.model_dir}, held_out)[0]["reward"] == pytest.approx(
        after["reward"]
    )
    model = AutoModelForCausalLM.from_pretrained(result.model_dir)
    assert model.dtype == torch.float32 and model.lm_head.weight is model.model.embed_tokens.weight
    assert not torch.equal(model.lm_head.weight, model.lm_head.weight.bfloat16().float())
    assert AutoTokenizer.from_pretrained(result.model_dir).chat_template == tiny.TEMPLATE


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "gemma3_text", "gpt2", "qwen3_5_text"])
def test_engine_and_trainer_agree_on_every_step_and_a_run_repeats_bit_for_bit(config, model_of, family):
    options = [f"model={model_of(family)}", "sampling.temperature=0.7", "sampling.top_p=0.9", "sampling.top_k=50"]
    options += ["batch.updates=2", "algorithm.kl=0.05"]
    first, second = again(config, "first", *options), again(config, "second", *options)
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in first.metrics)
    assert first.metrics[-1]["kl"] > first.metrics[0]["kl"] > 0
    assert untimed(first) == untimed(second) and rows(first, "samples") == rows(second, "samples")
    torch.testing.assert_close(weights(first.model_dir), weights(second.model_dir), atol=0, rtol=0)
    assert weights(first.model_dir).keys() == weights(model_of(family)).keys()


@pytest.mark.parametrize("extra", [[], pytest.param(["train.lora={}", "algorithm.kl=0.1"], marks=pytest.mark.slow)])
def test_a_run_on_tritons_kernels_has_the_plain_paths_samples_and_gradients(
    config, kernel_device, extra, monkeypatch, caplog
):
    options = ["steps=2", "batch.prompts=1", "batch.samples=3", "sampling.max_tokens=3", "sampling.temperature=0.7"]
    options += ["precision=fp32", "optimizer.eps=1e-5", "algorithm.entropy_bonus=0.1", *extra]
    ours = again(config, "triton", *options)
    monkeypatch.setenv("TREADLE_KERNELS", "torch")
    plain = again(config, "torch", *options)
    assert [json.loads((it.output_dir / "run.json").read_text())["kernels"] for it in (ours, plain)] == [
        "triton",
        "torch",
    ]
    assert [s["completion_ids"] for s in rows(ours, "samples")] == [s["completion_ids"] for s in rows(plain, "samples")]
    assert [m["grad_norm"] for m in ours.metrics] == pytest.approx([m["grad_norm"] for m in plain.metrics], rel=1e-4)
    torch.testing.assert_close(weights(ours.model_dir), weights(plain.model_dir), atol=1e-4, rtol=0)
    assert all(line["logprob_gap"] < 1e-4 for line in ours.metrics) and "without" not in caplog.text


def test_the_split_changes_neither_samples_nor_gradients(config):
    whole = again(config, "whole")
    split = again(config, "split", "train.micro_batch_tokens=1", "rollout.cache_tokens=40", "rollout.max_running=5")
    assert [s["completion_ids"] for s in rows(split, "samples")] == [
        s["completion_ids"] for s in rows(whole, "samples")
    ]
    assert [m["grad_norm"] for m in split.metrics] == pytest.approx([m["grad_norm"] for m in whole.metrics], rel=1e-4)


def test_evaluating_changes_nothing(config):
    watched = again(config, "watched", f"data.eval={config['data']['train']}", "eval.every=1")
    assert untimed(watched) == untimed(again(config, "alone"))


def test_every_sample_step_and_seed_has_its_own_randomness(config, tmp_path):
    one_row = tiny.write_rows(tmp_path / "one.jsonl", [{"question": "q"}])
    runs = [again(config, seed, f"seed={seed}", f"data.train={one_row}", "optimizer.lr=0") for seed in (0, 1)]
    completions = [tuple(sample["completion_ids"]) for run in runs for sample in rows(run, "samples")]
    assert len(set(completions)) == len(completions) == 2 * 3 * 12


def test_the_models_own_sampling_defaults_are_ignored(config, tmp_path):
    folder = tiny.save_model(tmp_path / "opinionated", "llama")
    GenerationConfig(do_sample=True, top_k=1, repetition_penalty=9.0, eos_token_id=tiny.EOS).save_pretrained(folder)
    assert untimed(again(config, "theirs", f"model={folder}")) == untimed(again(config, "ours"))


def test_the_run_folder(config):
    train = config["data"]["train"]
    config["data"]["eval"] = {"a": train, "b": train}
    config |= {
        "steps": None,
        "epochs": 1.5,
        "eval": {"every": 2, "samples": 2, "temperature": 1},
        "log": {"samples": 5},
    }
    result = treadle.train(config)

    assert [line["step"] for line in result.metrics] == [1, 2, 3, 4, 5] and result.metrics == rows(result, "metrics")
    assert set(result.metrics[0]) >= {
        *("reward", "loss", "grad_norm", "lr", "entropy", "logprob_gap", "completion_tokens", "truncated"),
        *("flat_groups", "seconds", "seconds/rollout", "seconds/train", "rewards/lambda", "failures/lambda"),
    }
    assert [(line["step"], line["set"]) for line in result.evals] == [(n, s) for n in (0, 2, 4, 5) for s in "ab"]
    assert result.evals[0]["count"] == 10 and {"pass@1", "pass@2", "rewards/lambda"} <= set(result.evals[0])
    samples = rows(result, "samples")
    assert [(s["step"], s["group"]) for s in samples[:6]] == [(1, 0)] * 4 + [(1, 1), (2, 3)]
    assert set(samples[0]) >= {"prompt", "completion", "reward", "advantage", "finish_reason"}
    expected = tiny.stock_logprobs(tiny.stock(config["model"]), samples[0]["prompt_ids"], samples[0]["completion_ids"])
    assert samples[0]["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    resolved = treadle.Config(**yaml.safe_load((result.output_dir / "config.yaml").read_text()))
    assert (resolved.eval.max_tokens, resolved.optimizer.betas) == (8, (0.9, 0.999))


def test_stages_inside_a_running_event_loop_and_nothing_is_left_behind(config):
    before = descendants()

    async def notebook_cell():
        run = treadle.Run(treadle.Config(**config))
        run.start()
        assert descendants() - before
        result = run.train()
        with pytest.raises(treadle.RunError, match="already trained"):
            run.train()
        run.close()
        run.close()
        return result

    assert len(asyncio.run(notebook_cell()).metrics) == 3
    assert descendants() <= before
    assert "treadle-loop" not in [thread.name for thread in threading.enumerate()]


def test_a_folder_is_never_shared_or_overwritten(config, tmp_path):
    with treadle.Run(config) as run:
        with pytest.raises(treadle.InputError, match="still going"):
            treadle.train(config)
        folder = run.train().output_dir
    contents = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for place, message in [
        (folder, "holds a run that differs"),
        (tmp_path, "other files"),
        (folder / "run.json", "as a folder"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            treadle.train(config | {"output_dir": place}, ["seed=1"])
    assert contents == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_run_that_never_trained_can_start_again(config, tmp_path):
    reward = tmp_path / "reward.py"
    config |= {"rewards": [{"name": f"{reward}:score", "on_failure": "stop"}]}
    reward.write_text("def score(completion): return lenn(completion)")
    with pytest.raises(treadle.RunError, match="lenn"):
        treadle.train(config)
    reward.write_text("def score(completion): return len(completion) / 2")
    assert len(treadle.train(config).metrics) == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=./nowhere", "there is no folder ./nowhere"),
        ("data.train=nowhere.jsonl", "nowhere.jsonl: there is no such file"),
        ("data.eval=nowhere.jsonl", "nowhere.jsonl: there is no such file"),
        ("data.columns.prompt=text", "data.columns.prompt is `text`"),
        ("rewards=[maths]", "Did you mean `math`"),
        ("sampling.max_tokens=2048", "leaves no room for a prompt"),
        ("sampling.stop_ids=[999]", "ids end at 271"),
        ("output_dir=s3://bucket/run", "is the URL"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(config, override, message, monkeypatch):
    monkeypatch.setattr(training, "start_roles", None)
    before = descendants()
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(config, [override])
    assert not Path(config["output_dir"]).exists() and descendants() <= before


@pytest.mark.parametrize("on_failure", ["skip", 0])
def test_a_reward_that_always_fails_stops_with_its_own_traceback(config, on_failure):
    def broken(row):
        return row["absent"]

    config |= {"steps": 2, "rewards": [{"name": broken, "on_failure": on_failure}, "f1"]}
    for call in (treadle.train, lambda config: treadle.evaluate(config, [f"data.eval={config['data']['train']}"])):
        with pytest.raises(treadle.RunError, match=r"(?s)`broken` fails on every call.*in broken.*KeyError: 'absent'"):
            call(config)


def test_a_run_that_never_scores_stops_and_says_so(config):
    with pytest.raises(treadle.RunError, match="No episode has been scored"):
        treadle.train(config | {"rewards": [lambda: None], "steps": 50})


def test_a_non_finite_gradient_is_skipped_and_counted(config, monkeypatch):
    factors = iter([torch.nan])
    monkeypatch.setattr(treadle.Algorithm, "loss", lambda _, scores, columns: scores.logprob * next(factors, 0))
    result = treadle.train(config)
    assert [(line["skipped_updates"], line["grad_norm"]) for line in result.metrics] == [(1, None), (0, 0), (0, 0)]
    torch.testing.assert_close(weights(result.model_dir), weights(config["model"]), atol=0, rtol=0)
