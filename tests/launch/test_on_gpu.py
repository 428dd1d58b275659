"""Each kind of run on one GPU: in fp32 it is the CPU's run, and in bf16 it resumes bit for bit."""

import json

import pytest
import torch

import treadle
from tests import tiny, tiny_vision
from tests.algorithms.test_offline import chats, pairs
from tests.launch.test_learned_rewards import save_classifier
from tests.launch.test_train import again, rows, weights

pytestmark = pytest.mark.gpu

KINDS = {
    "grpo": ["algorithm.kl=0.05", "batch.updates=2", "sampling.top_p=0.9"],
    "ppo": ["algorithm.name=ppo"],
    "gkd": ["algorithm.name=gkd", "teacher.model={qwen3}", "rewards=[]"],
    "sft": ["algorithm.name=sft", "data.train={chats}"],
    "dpo": ["algorithm.name=dpo", "data.train={pairs}"],
    "reward_model": ["algorithm.name=reward_model", "data.train={pairs}"],
    "learned reward": ["rewards=[{{name: reward_model, args: {{model: {classifier}}}}}]"],
    "lora": ["train.lora={{}}", "algorithm.kl=0.05"],
    "fp16": ["precision=fp16"],
    "muon": ["optimizer.name=muon"],
    "router replay": ["model={qwen3_moe}", "algorithm.router_replay=r3"],
    "linear attention": ["model={qwen3_5_text}"],
    "images": ["model={qwen3_vl}", "data.train={pictures}", "train.vision=train"],
}


@pytest.fixture(params=KINDS)
def options(request, resumable, model_of, tmp_path):
    del resumable["data"]["eval"]
    if request.param in ("sft", "dpo", "reward_model"):
        del resumable["rewards"], resumable["sampling"], resumable["batch"]["samples"]
    tiny_vision.picture(0).save(tmp_path / "0.png")
    pictures = [{"question": "Why?", "images": it} for it in (["0.png"], [])]
    tables = {"chats": chats(), "pairs": pairs(), "pictures": pictures}
    names = {name: tiny.write_rows(tmp_path / f"{name}.jsonl", table) for name, table in tables.items()}
    names |= {family: model_of(family) for family in ("qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_vl")}
    names["classifier"] = save_classifier(tmp_path / "classifier")
    return ["steps=2", "optimizer.lr=1e-3", *(it.format(**names) for it in KINDS[request.param])]


def test_fp32_has_the_cpus_samples_and_gradients(resumable, options, monkeypatch):
    gpu = again(resumable, "gpu", *options, "precision=fp32")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cpu = again(resumable, "cpu", *options, "precision=fp32")
    assert [json.loads((it.output_dir / "run.json").read_text())["device"] for it in (gpu, cpu)] == ["cuda", "cpu"]
    for ours, theirs in zip(gpu.metrics, cpu.metrics, strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-2) and ours["grad_norm"] > 0
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-2, abs=1e-4)
    if "completion_tokens" in gpu.metrics[0] and "logprob_gap" in gpu.metrics[0]:
        ours, theirs = ([sample["completion_ids"] for sample in rows(it, "samples")] for it in (gpu, cpu))
        assert ours == theirs


def test_bf16_resumes_bit_for_bit(resumable, options):
    unbroken = again(resumable, "unbroken", *options)
    again(resumable, "resumed", *options, "steps=1")
    resumed = again(resumable, "resumed", *options)
    assert all(line["grad_norm"] > 0 and line.get("logprob_gap", 0) < 0.1 for line in resumed.metrics)
    torch.testing.assert_close(weights(unbroken.model_dir), weights(resumed.model_dir), atol=0, rtol=0)


async def two_turns(row, client):
    messages = [{"role": "user", "content": row["question"]}]
    for _ in range(2):
        reply = (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message
        messages += [reply, {"role": "user", "content": "Sure?"}]
    return reply.content


@pytest.mark.parametrize("staleness", [0, 1])
def test_an_agent_trains_through_the_gateway(config, staleness):
    pytest.importorskip("openai")
    result = treadle.train(config | {"agent": two_turns}, [f"rollout.staleness={staleness}", "optimizer.lr=1e-5"])
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 0.1 for line in result.metrics)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("backend", ["torch", "megatron"])
def test_a_trainer_and_an_engine_take_turns_in_two_processes(config, model_of, backend, family):
    pytest.importorskip("ray")
    pytest.importorskip(backend)
    options = [f"model={model_of(family)}", "precision=fp32", "steps=2", "optimizer.eps=1e-5"]
    layout = ["runtime=ray", "ray.device=gpu", "ray.address=local", f"train.backend={backend}", "recovery.restarts=0"]
    ours = again(config, "apart", *options, *layout, "train.offload=true", "rollout.sleep_level=2")
    for line, expected in zip(ours.metrics, again(config, "together", *options).metrics, strict=True):
        assert line["logprob_gap"] < 1e-3 and line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-2)
