"""Whole runs on several sources."""

import statistics

import pytest
import torch

import treadle
from tests import tiny
from tests.launch.test_learned_rewards import save_classifier
from tests.launch.test_resume import after_steps, assert_identical, unbroken
from tests.launch.test_train import again, rows, weights
from treadle.config import load_config
from treadle.launch.plan import make_plan

GKD = ["algorithm.name=gkd", "steps=1"]


def constant(value):
    return {"name": lambda: value, "label": "constant", "workers": 1}


@pytest.fixture
def config(resumable, tmp_path):
    sums = [{"question": f"Add {n}.", "answer": n, "response": f"It is {n}."} for n in range(8)]
    poems = [{"topic": f"Sing {n}.", "response": "La" * n} for n in range(1, 6)]
    train = [
        {"source": tiny.write_rows(tmp_path / "sums.jsonl", sums), "weight": 3},
        {"source": tiny.write_rows(tmp_path / "p.jsonl", poems), "name": "poems", "columns": {"prompt": "topic"}},
    ]
    rewards = [{"name": resumable["rewards"][0], "label": "ascii", "workers": 1}]
    return resumable | {"steps": 2, "data": {"train": train}, "rewards": rewards, "batch": {"prompts": 4, "samples": 2}}


def sources(config):
    return config["data"]["train"]


def test_each_source_has_its_share_its_rewards_its_curves_and_its_evaluation(config):
    sums, poems = sources(config)
    poems |= {"rewards": [constant(5)], "eval": poems["source"], "system": "Rhyme."}
    config["data"] |= {"holdout": 2, "eval": {"other": sums["source"]}}
    result = treadle.train(config)
    for line in result.metrics:
        assert (line["sources/sums/prompts"], line["sources/poems/prompts"], line["sources/poems/reward"]) == (3, 1, 5)
        assert line["reward"] == pytest.approx((3 * line["sources/sums/rewards/ascii"] + 5) / 4)
        assert "sources/sums/rewards/constant" not in line
    seen = {(it["source"], it["prompt"][:5], *it["rewards"]) for it in rows(result, "samples")}
    assert seen == {("sums", "u:Add", "ascii"), ("poems", "s:Rhy", "constant")}
    first = {line["set"]: line for line in result.evals[:3]}
    assert {name: line["count"] for name, line in first.items()} == {"other": 8, "sums": 2, "poems": 5}
    assert first["poems"]["reward"] == 5 and "rewards/ascii" in first["sums"].keys() & first["other"].keys()
    held_out = {it["prompt"] for it in rows(result, "eval_samples") if it["set"] == "sums"}
    assert not held_out & {it["prompt"] for it in rows(result, "samples")}
    assert treadle.evaluate(config) == result.evals[:3]
    assert make_plan(load_config(config, ["epochs=4"]))["batch"]["steps"] == 6 + 5


@pytest.mark.slow
def test_one_source_trains_as_plain_data_does(config):
    plain = again(config, "plain", f"data.train={sources(config)[0]['source']}")
    mixed = again(config | {"data": {"train": sources(config)[:1]}}, "mixed")
    torch.testing.assert_close(weights(mixed.model_dir), weights(plain.model_dir), atol=0, rtol=0)
    assert not any(key.startswith("sources/") for key in plain.metrics[0]) and "source" not in rows(plain, "samples")[0]


@pytest.mark.slow
def test_it_resumes_exactly_with_a_curriculum_and_refuses_other_weights(config, monkeypatch):
    sources(config)[1]["rewards"] = [constant(1)]
    options = ["steps=8", "data.flat_weight=0.2", "checkpoint.every=3", "data.holdout=3"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_steps(patch, lambda step: 1 / (step - 7))
        treadle.train(config, options)
    with pytest.raises(treadle.InputError, match=r"data.train.0.weight was 3.0 and is 2.0"):
        treadle.train(config, [*options, "data.train.0.weight=2"])
    assert_identical(result := treadle.train(config, options), unbroken(config, *options))
    assert result.metrics[-1]["flat_prompts"] >= 2 / 7 and result.metrics[-1]["sources/poems/prompts"] == 1


@pytest.mark.slow
def test_a_reward_that_always_fails_on_one_source_stops_the_run(config):
    sources(config)[1]["rewards"] = [{"name": lambda: 1 / 0, "label": "broken", "workers": 1}]
    with pytest.raises(treadle.RunError, match=r"`broken` fails on every call(.|\n)*ZeroDivisionError"):
        treadle.train(config)


@pytest.mark.slow
def test_each_source_learns_from_its_own_teacher(config, model_of):
    """The policy as a teacher has nothing to teach, so the gradient is that of the other source alone."""
    sums, poems = sources(config)
    config |= {"rewards": [], "data": {"train": [sums, poems], "holdout": 1}}
    sums["teacher"], poems["teacher"] = ({"model": it, "top_k": 8} for it in (model_of("qwen3"), config["model"]))
    result = again(config, "two", *GKD)
    student, teacher, terms = tiny.stock(config["model"]), tiny.stock(model_of("qwen3")), []
    for it in rows(result, "samples"):
        read = it["prompt_ids"], it["completion_ids"]
        ours, theirs = (
            tiny.stock_distributions(m, *read).exp() for m in (student, teacher if it["source"] == "sums" else student)
        )
        top = theirs.topk(8).indices
        p, q = (torch.cat([(kept := side.gather(1, top)), 1 - kept.sum(1, keepdim=True)], 1) for side in (theirs, ours))
        terms += ((p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()).sum(1) / 2).tolist()
    assert result.metrics[0]["loss"] == pytest.approx(sum(terms) / len(terms), rel=1e-4)
    assert abs(result.metrics[0]["sources/poems/divergence"]) < 1e-6 < result.metrics[0]["sources/sums/divergence"]
    before = {line["set"]: line["divergence"] for line in result.evals[:2]}
    assert before["sums"] > 0.01 and abs(before["poems"]) < 1e-6
    assert [line["divergence"] for line in treadle.evaluate(config, GKD)] == pytest.approx([*before.values()], abs=1e-6)


@pytest.mark.slow
def test_one_source_can_have_rewards_and_another_a_teacher(config, model_of):
    sums, poems = sources(config)
    sums["rewards"], poems["teacher"], config["rewards"] = config["rewards"], model_of("qwen3"), []
    result = again(config, "run", "steps=1", "data.holdout=1")
    student, teacher, terms = tiny.stock(config["model"]), tiny.stock(model_of("qwen3")), []
    for it in rows(result, "samples"):
        ours, theirs = (tiny.stock_logprobs(m, it["prompt_ids"], it["completion_ids"]) for m in (student, teacher))
        terms += (-it["advantage"] - (theirs - ours) * (it["source"] == "poems")).tolist()
    assert result.metrics[0]["loss"] == pytest.approx(sum(terms) / len(terms), rel=1e-4)
    assert [("divergence" in line, line["reward"] is None) for line in result.evals[:2]] == [
        (False, False),
        (True, True),
    ]


@pytest.mark.parametrize("algorithm", ["sft", pytest.param("dpo", marks=pytest.mark.slow)])
def test_algorithms_that_sample_nothing_mix_too(config, tmp_path, algorithm):
    if algorithm == "dpo":
        for source, column in zip(sources(config), ("prompt", "topic"), strict=True):
            pairs = [{column: f"{column} {n}?", "chosen": "Yes.", "rejected": "No"} for n in range(5)]
            source["source"] = tiny.write_rows(tmp_path / f"{column}s.jsonl", pairs)
        sources(config)[0]["name"] = "sums"
    config |= {"rewards": [], "batch": {"prompts": 4}, "algorithm": algorithm, "sampling": {}}
    result = again(config, "run", "data.holdout=1", "steps=3")
    assert [(it["sources/sums/prompts"], it["sources/poems/prompts"]) for it in result.metrics] == [(3, 1)] * 3
    for line in result.metrics:
        size = "prompts" if algorithm == "dpo" else "completion_tokens"
        losses, sizes = ([line[f"sources/{name}/{key}"] for name in ("sums", "poems")] for key in ("loss", size))
        assert line["loss"] == pytest.approx(statistics.fmean(losses, sizes), rel=1e-5)
    assert losses[0] != losses[1] and [line["set"] for line in result.evals] == ["sums", "poems"] * 2
    assert all(after["loss"] < before["loss"] for before, after in zip(result.evals, result.evals[2:], strict=False))


@pytest.mark.slow
def test_a_source_can_have_an_environment(config):
    class Twice:
        def reset(self, row):
            return row["topic"]

        def step(self, reply):
            return "More.", 2, False

    sources(config)[1] |= {"environment": Twice, "rewards": [], "columns": None}
    result = again(config, "run", "episode={turns: 2, workers: 1}", "data.holdout=1")
    assert all((it["sources/poems/reward"], it["sources/poems/turns"]) == (4, 2) for it in result.metrics)
    assert all(("turns" in it) == (it["source"] == "poems") for it in rows(result, "samples"))
    assert result.evals[1]["reward"] == 4 and result.evals[0]["reward"] <= 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train.0.wieght=2"], "data.train.0.wieght is not a known key. Did you mean `weight`"),
        (["data.train.0.weight=0"], "data.train.0.weight is 0, but should be greater than 0"),
        (["data.train.0.name=poems"], "data.train.1.name is `poems`, as another source's is"),
        (["data.train.0.name=a/b"], "data.train.0.name is 'a/b'"),
        (["data.train.1.rewards=[]"], "data.train.1.rewards is missing or empty"),
        (["data.train.1.eval=e.jsonl", "data.train.1.holdout=1"], "data.train.1.holdout and `eval` are both set"),
        (["data.train.1.holdout=1", "data.eval={poems: e.jsonl}"], "data.eval.poems is also the name"),
        (["data.train.1.agent=a:b", "data.train.1.tools=a:b"], "data.train.1.tools and agent are both set"),
        (["data.train.1.teacher=t", "algorithm.name=gkd"], "data.train.0.teacher is missing"),
        (["data.train.1.teacher=t", "teacher=u", "algorithm.name=gkd"], "need the same top_k"),
        (["data.train.0.rewards=f1", "data.train.1.rewards=f1", "rewards=[]", "data.eval=e"], "data.eval has the set"),
        (["data.train.1.rewards=[]", "data.train.1.teacher=t", "algorithm.dynamic_sampling=true"], "`poems` has none"),
        (["data.train.1.holdout=5"], "data.train.1.holdout is 5, which leaves none of the 5 rows"),
        (["data.train.0.rewards=regex"], "takes `pattern`, .* not a column of .*sums.jsonl"),
        (["rewards=[]", "teacher=t", "data.flat_weight=0.5"], "data.flat_weight works on"),
    ],
)
def test_what_cannot_work_is_refused(config, overrides, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(config, overrides)


@pytest.mark.slow
def test_with_staleness_a_reward_model_and_a_curriculum_each_prompt_trains_once(cluster, config, tmp_path, monkeypatch):
    sums, poems = sources(config)
    sums["rewards"] = [{"name": "reward_model", "args": {"model": save_classifier(tmp_path / "scorer")}}]
    poems["rewards"], config["rewards"] = [constant(1)], []
    options = ["steps=10", "rollout.staleness=1", "ray.device=cpu", "data.flat_weight=0.2", "checkpoint.every=4"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_steps(patch, lambda step: 1 / (step - 9))
        treadle.train(config, options)
    first = [(it["group"], it["prompt"]) for it in tiny.read_rows(tmp_path / "run/samples.jsonl")]
    samples = rows(treadle.train(config, options), "samples")
    assert [it["group"] for it in samples[::2]] == [*range(40)]
    assert [(it["group"], it["prompt"]) for it in samples[: len(first)]] == first


@pytest.mark.slow
def test_rows_in_memory_and_a_loop_of_ones_own(config):
    in_memory = [{"question": f"Why {n}?", "source": "quiz"} for n in range(3)]
    config |= {"rewards": [], "data": {"train": [{"source": in_memory, "name": "why", "rewards": [constant(2)]}]}}
    with treadle.Run(config) as run:
        for step in run.steps():
            with pytest.raises(
                treadle.InputError, match=r"step.sample:1: this row is of none of the mixture's sources"
            ):
                step.sample(["Why not?"])
            step.learn(step.sample([group.prompt for group in step.sample()]))
        assert [line["sources/why/reward"] for line in run.finish().metrics] == [2, 2]
