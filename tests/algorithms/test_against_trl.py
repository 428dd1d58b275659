"""The losses that TRL has too, on the same batch. `make test-trl` runs these."""

from dataclasses import replace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import treadle
from tests import tiny
from tests.algorithms import naive
from tests.algorithms import test_offline as offline
from tests.algorithms.test_recipes import step

pytestmark = pytest.mark.trl


def padded(rows):
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)


def assert_agree(config, model, their_loss):
    """On the second update, where the ratio is no longer 1."""
    metrics, gradients = step(config)
    adamw, losses = torch.optim.AdamW(model.parameters(), lr=naive.LR, eps=1e-2, weight_decay=0), []
    groups = naive.make_groups(config)
    for part, ours in zip((groups[:2], groups[2:]), gradients, strict=True):
        losses.append(their_loss(part))
        losses[-1].backward()
        torch.testing.assert_close(ours, {name: p.grad for name, p in model.named_parameters()}, atol=1e-4, rtol=1e-4)
        adamw.step()
        adamw.zero_grad()
    assert metrics["loss"] == pytest.approx(sum(losses).item() / 2, abs=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"clip_high": 0.28}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ({"average": "sequence", "kl": 0.1}, {"loss_type": "grpo", "beta": 0.1, "use_bias_correction_kl": False}),
        ({"average": "constant", "dual_clip": 1.3}, {"loss_type": "dr_grpo", "delta": 1.3}),
        (
            {"loss": "gspo", "average": "sequence", "clip_low": 0.03, "clip_high": 0.03},
            {"epsilon": 0.03, "loss_type": "grpo", "importance_sampling_level": "sequence"},
        ),
        ({"loss": "cispo", "cap": 1.2}, {"loss_type": "cispo", "epsilon_high": 1.2}),
        ({"loss": "sapo", "average": "sequence"}, {"loss_type": "sapo"}),
        ({"entropy_bonus": 0.3}, {"loss_type": "dapo", "entropy_coef": 0.3}),
    ],
)
def test_the_grpo_family(model_of, tmp_path, ours, theirs):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config, start = naive.configure(model_of("qwen3"), None, ours), tiny.stock(model_of("qwen3"))
    sampling = {"temperature": naive.TEMPERATURE, "max_completion_length": naive.MAX_TOKENS}
    plain = {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "report_to": "none"}
    options, data = GRPOConfig(tmp_path, **sampling, **plain, **theirs), Dataset.from_list([{"prompt": "a"}] * 8)
    trainer = GRPOTrainer(config.model, lambda **_: 0, options, train_dataset=data)
    trainer.current_gradient_accumulation_steps = 1

    def their_loss(groups):
        groups = [replace(g, episodes=[e for e in g.episodes if e.reward is not None]) for g in groups]
        turns = [episode.turns[0] for group in groups for episode in group.episodes]
        old = padded(tiny.stock_logprobs(start, t.context, t.ids, naive.TEMPERATURE).detach() for t in turns)
        inputs = {
            "prompt_ids": padded(t.context for t in turns),
            "prompt_mask": padded([1] * len(t.context) for t in turns),
            "completion_ids": padded(t.ids for t in turns),
            "completion_mask": padded([1] * len(t.ids) for t in turns),
            "advantages": torch.tensor(naive.naive_advantages("grpo", groups)).float(),
            "old_per_token_logps": old,
            "ref_per_token_logps": old,
            "num_items_in_batch": torch.tensor(float(sum(len(t.ids) for t in turns))),
        }
        return trainer._compute_loss(trainer.model, inputs)

    assert_agree(config, trainer.model, their_loss)


@pytest.mark.parametrize("beta", [0, 0.25, 1])
def test_the_generalised_jsd(model_of, beta):
    from trl.experimental.gkd import GKDTrainer

    config = naive.configure(model_of("llama"), model_of("qwen3"), {"name": "gkd", "beta": beta})
    student, teacher = tiny.stock(config.model), tiny.stock(config.teacher.model)

    def their_loss(groups):
        pairs = [(group.prompt, episode.turns[0]) for group in groups for episode in group.episodes]
        q = padded(tiny.stock_distributions(student, t.context, t.ids) for _, t in pairs)
        p = padded(tiny.stock_distributions(teacher, it.teacher_ids or t.context, t.ids).detach() for it, t in pairs)
        labels = padded([100] * len(t.ids) for _, t in pairs) - 100
        return GKDTrainer.generalized_jsd_loss(q, p, labels, beta=beta, temperature=naive.TEMPERATURE)

    assert_agree(config, student, their_loss)


@pytest.mark.parametrize("name", ["sft", "sigmoid", "ipo", "simpo", "reward_model"])
def test_learning_from_rows(model_of, tmp_path, name):
    import trl
    from datasets import Dataset
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    start, other, tokenizer = model_of("llama"), model_of("qwen3"), tiny.make_tokenizer()
    plain = {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "report_to": "none"}
    plain |= {"output_dir": tmp_path / "theirs", "per_device_train_batch_size": offline.ROWS}
    data, load = {"train_dataset": Dataset.from_list(offline.pairs()), "processing_class": tokenizer}, tiny.stock
    if name == "sft":
        marked = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>{% endgeneration %}{% else %}"
        tokenizer.chat_template = tiny.TEMPLATE.replace(
            "{{ m.content }}</s>", marked + "{{ m.content }}</s>{% endif %}"
        )
        data["train_dataset"] = Dataset.from_list(offline.chats())
        ours, theirs = (
            {"name": name},
            trl.SFTTrainer(load(start), trl.SFTConfig(**plain, assistant_only_loss=True), **data),
        )
    elif name == "reward_model":
        start, load = offline.save_classifier(start, tmp_path / "start"), offline.classifier
        ours, theirs = {"name": name}, trl.RewardTrainer(load(start), trl.RewardConfig(**plain), **data)
    elif name == "simpo":
        tokenizer.bos_token = None  # Or it adds one that the template does not.
        options = CPOConfig(**plain, loss_type=name, beta=2, cpo_alpha=0.5)
        ours, theirs = (
            {"name": "dpo", "loss": name, "beta": 2, "sft_weight": 0.5},
            CPOTrainer(load(start), options, **data),
        )
    else:
        ours = {"name": "dpo", "loss": name}
        theirs = trl.DPOTrainer(load(start), load(other), trl.DPOConfig(**plain, loss_type=name), **data)
    reference = {"reference": other} if name in ("sigmoid", "ipo") else {}
    result = treadle.train(offline.configure(start, tmp_path, ours, scorers=reference))
    loss = theirs.compute_loss(theirs.model, next(iter(theirs.get_train_dataloader())))
    offline.assert_step(result, theirs.model, loss, load)
