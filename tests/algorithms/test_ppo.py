"""PPO as a whole run, against stock transformers and a GAE that is written out."""

import pytest
import torch

import treadle
from tests import tiny
from tests.algorithms.test_offline import DESCENT, classifier, save_classifier
from treadle.checkpoint.export import weights_of
from treadle.checkpoint.tensors import Stored
from treadle.launch.plan import make_plan

OPTIONS = {"name": "ppo", "gamma": 0.9, "lam": 0.8, "kl": 0.1, "value_clip": 0.05, "epochs": 2}


def descent(rate):
    return DESCENT | {"lr": rate * DESCENT["lr"]}


def oracle(samples, policy, critic, reference, rate):
    """Two passes in two updates, of each model. Returns their mean losses."""

    def logprobs(model, sample):
        return tiny.stock_logprobs(model, sample["prompt_ids"], sample["completion_ids"])

    def values(sample):
        hidden = critic.base_model(torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])).last_hidden_state
        return critic.score(hidden)[0, len(sample["prompt_ids"]) - 1 : -1, 0]

    with torch.no_grad():
        for sample in samples:
            old, value = logprobs(policy, sample), values(sample)
            rewards = -0.1 * (old - logprobs(reference, sample))
            rewards[-1] += sample["reward"]
            errors = rewards + 0.9 * torch.cat([value[1:], torch.zeros(1)]) - value
            sums = [sum((0.9 * 0.8) ** n * error for n, error in enumerate(errors[at:])) for at in range(len(errors))]
            sample |= {"old": old, "value": value, "gae": torch.stack(sums)}
    every = torch.cat([sample["gae"] for sample in samples])
    losses = []
    for part in (samples[: len(samples) // 2], samples[len(samples) // 2 :]) * 2:
        old, value, gae = (torch.cat([sample[key] for sample in part]) for key in ("old", "value", "gae"))
        ratio = (torch.cat([logprobs(policy, sample) for sample in part]) - old).exp()
        advantage, now = (gae - every.mean()) / every.std(), torch.cat(list(map(values, part)))
        held = value + (now - value).clamp(-0.05, 0.05)
        policy_loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        value_loss = torch.maximum((now - gae - value).square(), (held - gae - value).square()).mean() / 2
        (policy_loss + value_loss).backward()
        with torch.no_grad():
            for parameter in (*policy.parameters(), *critic.parameters()):
                parameter -= rate * parameter.grad
                parameter.grad = None
        losses.append([policy_loss.item(), value_loss.item()])
    assert (ratio - 1).abs().max() > 0.2 and (now != held).any(), "Both clips must have a part."
    return torch.tensor(losses).mean(0).tolist()


def check(config, model_of, tmp_path, critic, **more):
    start = save_classifier(model_of("qwen3"), tmp_path / "critic")
    config |= {
        "algorithm": OPTIONS,
        "critic": {"model": start, "optimizer": descent(0.05), **critic},
        "scorers": {"reference": model_of("qwen3")},
        "optimizer": descent(0.05),
        "batch": {"prompts": 4, "samples": 2, "updates": 2},
        "steps": 1,
        "checkpoint": {},
        "log": {"samples": "all"},
    }
    result = treadle.train(config | more)
    policy, values = tiny.stock(config["model"]), classifier(start)
    losses = oracle(
        tiny.read_rows(result.output_dir / "samples.jsonl"), policy, values, tiny.stock(model_of("qwen3")), 0.05
    )
    assert [result.metrics[0][key] for key in ("loss", "critic/loss")] == pytest.approx(losses, abs=2e-4)
    torch.testing.assert_close(tiny.stock(result.model_dir).state_dict(), policy.state_dict(), atol=3e-5, rtol=0)
    specs, get = weights_of(Stored(result.output_dir / "checkpoints/step-000001/critic"))
    torch.testing.assert_close({name: get(name) for name in specs}, dict(values.state_dict()), atol=3e-5, rtol=0)


def test_losses_and_gradients(config, model_of, tmp_path):
    check(config, model_of, tmp_path, {}, train={"micro_batch_tokens": 40})


@pytest.mark.slow
@pytest.mark.parametrize("critic", [{}, {"devices": 1}])
def test_on_two_ranks_with_the_critic_beside_them_or_apart(config, model_of, tmp_path, cluster, critic):
    check(config, model_of, tmp_path, critic, train={"devices": 2})


def test_only_the_critic_learns_in_its_warm_up_and_one_sample_is_enough(config):
    config |= {"algorithm": "ppo", "critic": {"warmup": 8, "optimizer": {"lr": 1e-2}}, "steps": 8}
    result = treadle.train(config, ["batch.samples=1"])
    torch.testing.assert_close(
        *(tiny.stock(it).state_dict() for it in (result.model_dir, config["model"])), atol=0, rtol=0
    )
    assert result.metrics[0]["critic/value"] == 0 < result.metrics[-1]["critic/value"]


def test_a_step_with_no_scored_episode(config):
    config |= {"algorithm": {"name": "ppo", "kl": 0.1}}
    with treadle.Run(config | {"rewards": [lambda: None]}) as run:
        step = next(run.steps())
        metrics = step.learn(step.sample()).metrics
    assert metrics["loss"] == metrics["critic/loss"] == metrics["critic/grad_norm"] == 0


def test_the_plan_counts_the_critic(config):
    def plan(**changes):
        return make_plan(treadle.Config(**config | changes), device_memory=1 << 34)

    alone, beside, apart = plan(), plan(algorithm="ppo"), plan(algorithm="ppo", critic={"devices": 2})
    assert [pool["roles"] for pool in beside["pools"]] == [("train", "rollout", "critic")]
    assert [(pool["roles"], pool["devices"]) for pool in apart["pools"]] == [
        (("train", "rollout"), 1),
        (("critic",), 2),
    ]
    assert (
        beside["memory"]["critic"]["training"]["optimizer"] > 0
        and beside["checkpoint_bytes"] > alone["checkpoint_bytes"]
    )
