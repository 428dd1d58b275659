"""sft, dpo and reward_model as whole runs, against stock transformers one conversation at a time."""

import random

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import treadle
from tests import tiny
from treadle.algorithms import registry
from treadle.launch.export import export
from treadle.launch.plan import make_plan

# With so large an epsilon and rate, and no momentum, AdamW's step is minus the gradient.
DESCENT = {"lr": 1e6, "eps": 1e6, "betas": [0, 0], "max_grad_norm": None}
ROWS = 5


def words(rng):
    return "".join(rng.choices("abc ", k=rng.randrange(1, 20))) + "."


def talk(rng, exchanges):
    return [{"role": role, "content": words(rng)} for _ in range(exchanges) for role in ("user", "assistant")]


def chats():
    rng = random.Random(0)
    return [{"messages": talk(rng, 1 + n % 3)} for n in range(ROWS)]


def pairs():
    rng = random.Random(1)
    return [
        {"prompt": talk(rng, 1 + n % 2)[:-1], "chosen": talk(rng, 1)[1:], "rejected": talk(rng, 1)[1:]}
        for n in range(ROWS)
    ]


def configure(model, folder, algorithm, **more):
    name = algorithm if isinstance(algorithm, str) else algorithm["name"]
    data = tiny.write_rows(folder / "rows.jsonl", chats() if name == "sft" else pairs())
    return {
        "model": model,
        "output_dir": str(folder / "run"),
        "algorithm": algorithm,
        "data": {"train": data, "eval": data},
        "steps": 1,
        "batch": {"prompts": ROWS},
        "optimizer": DESCENT,
        "checkpoint": {"keep": 0},
    } | more


def reply_logprobs(model, messages):
    """Of the last message, with its end token."""
    encode = tiny.make_tokenizer().apply_chat_template
    context = encode(messages[:-1], add_generation_prompt=True)["input_ids"]
    return tiny.stock_logprobs(model, context, encode(messages)["input_ids"][len(context) :])


def sft_loss(model):
    turns = [row["messages"][:end] for row in chats() for end in range(2, len(row["messages"]) + 1, 2)]
    return -torch.cat([reply_logprobs(model, messages) for messages in turns]).mean()


def dpo_loss(model, reference, loss, beta):
    def gain(messages):
        values = reply_logprobs(model, messages)
        values = values if loss == "simpo" else values - reply_logprobs(reference, messages).detach()
        return values.sum() if loss == "sigmoid" else values.mean()

    leads = torch.stack([gain(it["prompt"] + it["chosen"]) - gain(it["prompt"] + it["rejected"]) for it in pairs()])
    if loss == "ipo":
        chosen = torch.cat([reply_logprobs(model, it["prompt"] + it["chosen"]) for it in pairs()])
        return (leads - 1 / (2 * beta)).square().mean() - 0.3 * chosen.mean()
    return -F.logsigmoid(beta * leads - (0.5 if loss == "simpo" else 0)).mean()


def reward_loss(model):
    def score(messages):
        return model(tiny.make_tokenizer().apply_chat_template(messages, return_tensors="pt")["input_ids"]).logits[0, 0]

    leads = [score(it["prompt"] + it["chosen"]) - score(it["prompt"] + it["rejected"]) for it in pairs()]
    return -F.logsigmoid(torch.stack(leads)).mean()


def classifier(folder, **options):
    model, report = AutoModelForSequenceClassification.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True, **options
    )
    assert options or not (report["missing_keys"] or report["unexpected_keys"])
    return model.eval()


def save_classifier(base, folder):
    torch.manual_seed(0)
    classifier(base, num_labels=1).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)


def assert_step(result, model, loss, load=tiny.stock):
    """The run's first loss is this one, and its one step was minus the gradient."""
    assert result.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert result.evals[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    loss.backward()
    trained = dict(load(result.model_dir).named_parameters())
    largest = max(it.grad.abs().max() for it in model.parameters() if it.grad is not None)
    assert largest > 1e-3
    for name, parameter in model.named_parameters():
        gradient = 0 if parameter.grad is None else parameter.grad
        assert (parameter - trained[name] - gradient).abs().max() < 1e-6 + 5e-4 * largest, name


def check_sft(model_of, folder, family="llama", **more):
    result = treadle.train(configure(model_of(family), folder, "sft", sampling={"temperature": 0.5}, **more))
    model = tiny.stock(model_of(family))
    assert_step(result, model, sft_loss(model))


def check_dpo(model_of, folder, loss="sigmoid", family="llama", **more):
    options = {"name": "dpo"} | ({} if loss == "sigmoid" else {"loss": loss, "beta": 2})
    options |= {"sft_weight": 0.3} if loss == "ipo" else {}
    reference = {} if loss == "simpo" else {"reference": model_of("qwen3")}
    result = treadle.train(configure(model_of(family), folder, options, scorers=reference, **more))
    model = tiny.stock(model_of(family))
    assert_step(result, model, dpo_loss(model, tiny.stock(model_of("qwen3")), loss, options.get("beta", 0.1)))


def check_reward_model(model_of, folder, family="llama", **more):
    start = save_classifier(model_of(family), folder / "start")
    result = treadle.train(configure(start, folder, "reward_model", **more))
    model = classifier(start)
    assert_step(result, model, reward_loss(model), classifier)


CHECKS = [check_sft, check_dpo, check_reward_model]


@pytest.mark.parametrize(("family", "budget"), [("llama", 1), ("llama", 1000), ("bloom", 100), ("qwen3_next", 100)])
@pytest.mark.parametrize("check", CHECKS)
def test_loss_and_gradient(model_of, tmp_path, check, family, budget):
    check(model_of, tmp_path, family=family, train={"micro_batch_tokens": budget})


@pytest.mark.parametrize("loss", ["ipo", "simpo"])
def test_the_other_losses_of_pairs(model_of, tmp_path, loss):
    check_dpo(model_of, tmp_path, loss)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"tensor": 2}, {"context": 2}])
@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(model_of, tmp_path, cluster, check, layout):
    check(model_of, tmp_path, train={"devices": 2, "micro_batch_tokens": 60, **layout})


@pytest.mark.parallel
@pytest.mark.parametrize("check", [check_sft, check_dpo])
def test_on_megatron(model_of, tmp_path, cluster, check):
    check(model_of, tmp_path, train={"backend": "megatron", "devices": 2, "pipeline": 2, "micro_batch_tokens": 60})


@pytest.mark.parametrize("train", [{}, {"lora": {}}])
def test_dpo_starts_level_with_its_own_model_and_learns(model_of, tmp_path, train):
    config = configure(model_of("llama"), tmp_path, "dpo", steps=6, optimizer={"lr": 3e-3}, train=train)
    before, after = treadle.train(config).evals
    assert (before["margin"], before["loss"]) == (0, pytest.approx(0.693147)) and after["accuracy"] == 1


@pytest.mark.parametrize("train", [{}, {"lora": {}}])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_language_model_becomes_a_classifier(model_of, tmp_path, family, train):
    config = configure(model_of(family), tmp_path, "reward_model", steps=4, optimizer={"lr": 3e-3}, train=train)
    result = treadle.train(config | {"checkpoint": {}})
    before, after = result.evals
    assert after["loss"] == pytest.approx(reward_loss(classifier(result.model_dir)).item(), rel=1e-4)
    assert after["loss"] < before["loss"] - 0.02
    export(result.output_dir, None, tmp_path / "exported")
    ours, exported = (load_file(it / "model.safetensors") for it in (result.model_dir, tmp_path / "exported"))
    torch.testing.assert_close(ours, exported)
    (line,) = treadle.evaluate(config | {"model": str(result.model_dir), "train": {}})
    assert line["loss"] == pytest.approx(after["loss"], rel=1e-4)
    if train:
        import peft

        adapted = peft.PeftModel.from_pretrained(
            classifier(config["model"], num_labels=1), result.output_dir / "adapter"
        )
        assert reward_loss(adapted).item() == pytest.approx(after["loss"], rel=1e-4)


def test_an_engine_starts_only_for_an_evaluation_that_has_rewards(model_of, tmp_path):
    config = configure(model_of("llama"), tmp_path, "sft", optimizer={"lr": 1e-2}, sampling={"max_tokens": 3})
    plan = make_plan(treadle.Config(**config))
    assert list(plan["memory"]) == ["train"] and plan["batch"]["layout"] == "chats"
    result = treadle.train(config | {"rewards": [lambda answer: float(answer.endswith("."))], "steps": 2})
    assert [(line["reward"], line["length"]) for line in result.evals] == [(1, 3), (1, 3)]
    assert result.evals[1]["loss"] == pytest.approx(sft_loss(tiny.stock(result.model_dir)).item(), rel=1e-4)
    assert tiny.read_rows(result.output_dir / "eval_samples.jsonl")[-1]["versions"] == [2] * 3


def test_long_chats_are_left_out_and_counted(model_of, tmp_path, caplog):
    lengths = [len(tiny.make_tokenizer().apply_chat_template(it["messages"])["input_ids"]) for it in chats()]
    config = configure(model_of("llama"), tmp_path, "sft")
    result = treadle.train(config, [f"data.max_length={sorted(lengths)[2]}"])
    assert result.evals[0]["count"] == 3 and "2 of 5 prompts are over the limit" in caplog.text


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("sft", "algorithm.clip_low=0.1", "algorithm.clip_low has no effect on sft"),
        ("sft", "batch.samples=4", "batch.samples has no effect on sft"),
        ("sft", "data.layout=pairs", "sft needs chats"),
        ("dpo", "algorithm.kl=0.1", "algorithm.kl has no effect on dpo"),
        ("dpo", "algorithm.loss=gspo", "takes sigmoid, ipo, simpo"),
        ("dpo", "algorithm.margin=1", "unless algorithm.loss is simpo"),
        ("dpo", "critic={}", "has the role `critic`"),
        ("reward_model", "train.backend=megatron", "trains only on torch"),
        ("ppo", "steps=1", "rewards is missing"),
    ],
)
def test_nothing_is_ignored(model_of, tmp_path, name, override, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(configure(model_of("llama"), tmp_path, name), [override])


@pytest.mark.parametrize("name", ["sft", "dpo", "reward_model", "ppo"])
def test_a_users_own_algorithm_of_the_same_name_wins(config, monkeypatch, name):
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))
    made = treadle.Config(**config | {"algorithm": {"name": name, "clip_low": 0.1}, "steps": 1})

    class Mine(treadle.Algorithm):
        def loss(self, scores, columns):
            return super().loss(scores, columns), {"beta": self.config.algorithm.beta}

    treadle.register_algorithm(name, Mine)
    assert treadle.train(made).metrics[0]["beta"] == pytest.approx(0.5)
