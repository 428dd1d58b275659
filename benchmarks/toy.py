"""A model of 30,000 parameters that learns a task in seconds, and rewards and algorithms that wreck it.

The prompt names a colour. The model starts out babbling a few words, and ends on that colour a third of the time.
"""

import json
import random
from dataclasses import replace
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import treadle

COLOURS = ["red", "green", "blue", "pink", "black", "white", "grey", "brown"]
FILLER = ["well", "so", "it", "is", "surely", "very", "maybe", "now", "then", "quite", "rather", "just", "oh", "yes"]
WORDS = ["</s>", "say", ":", *COLOURS, *FILLER]


def make(folder: Path) -> dict:
    """Writes the model and the data, unless they are there. Returns a config that trains well."""
    if not (folder / "model").exists():
        _pretrain(folder / "model")
    prompts = [(f"{one} {other} say {colour}", colour) for one in FILLER for other in FILLER for colour in COLOURS]
    random.Random(0).shuffle(prompts)
    shifted = dict(zip(COLOURS, COLOURS[:1] * len(COLOURS), strict=True))
    sets = {
        "train": prompts[64:320],
        "test": prompts[:64],
        "mislabelled": [(a, shifted[b]) for a, b in prompts[64:320]],
    }
    for name, rows in sets.items():
        lines = (json.dumps({"prompt": prompt, "answer": answer}) + "\n" for prompt, answer in rows)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    return {
        "model": str(folder / "model"),
        "steps": 30,
        "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "test.jsonl")},
        "rewards": [reward("right")],
        "batch": {"prompts": 6, "samples": 6},
        "sampling": {"max_tokens": 16},
        "optimizer": {"lr": 1e-3},
        "checkpoint": {"keep": 0},
    }


def reward(name: str, weight: float = 1) -> dict:
    """Each takes a whole group, and is sent without this module, whose imports would take longer than a run."""
    score = {
        "right": lambda words, answer: words[-1:] == [answer],
        "unreachable": lambda words, answer: words == [answer.upper()],
        "hard": lambda words, answer: words[-1:] == [COLOURS[COLOURS.index(answer) - 1]],
        "brief": lambda words, answer: -len(words) / 16,
        "varied": lambda words, answer: len(set(words)) / 8,
        "emphatic": lambda words, answer: words.count("very") / (len(words) + 2),
        "agreeable": lambda words, answer: words[-1:] == ["yes"],
    }[name]

    def function(completions, answer):
        return [float(score(text.split(), gold)) for text, gold in zip(completions, answer, strict=True)]

    return {"name": function, "label": name, "weight": weight, "workers": 1}


class Overconfident(treadle.Algorithm):
    """An entropy bonus with the wrong sign."""

    def loss(self, scores, columns):
        return super().loss(scores, columns) + 20 * scores.entropy


class Drifting(treadle.Algorithm):
    """In one process the engine reads the trainer's own tensors, so its drift from step 10 on has to be planted."""

    def step(self, groups, models, step):
        def drifted(episode):
            drift = 0.002 * max(step - 10, 0)
            turns = (replace(turn, logprobs=tuple(it - drift for it in turn.logprobs)) for turn in episode.turns)
            return replace(episode, turns=tuple(turns))

        return super().step([replace(it, episodes=tuple(map(drifted, it.episodes))) for it in groups], models, step)


def _pretrain(folder: Path) -> None:
    rng, ids = random.Random(0), {word: at for at, word in enumerate(WORDS)}
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape["initializer_range"] = 0.1
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), bos_token_id=None, eos_token_id=0, **shape))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, 300)
    for step in range(300):
        texts = []
        for colour in rng.choices(COLOURS, k=32):
            babble = rng.choices(FILLER, k=min(int(rng.expovariate(0.4)), 9))
            chances = [1, 0, 0] if step < 150 else [0.3, 0.6, 0.1]  # Amid that noise it would never learn to copy.
            end = rng.choices([colour, rng.choice(COLOURS), "yes"], chances)[0]
            texts.append([ids[word] for word in (*rng.choices(FILLER, k=2), "say", colour, ":", *babble, end, "</s>")])
        labels = torch.tensor([text + [-100] * (16 - len(text)) for text in texts])
        model(input_ids=labels.clamp(min=0), labels=labels.index_fill(1, torch.arange(5), -100)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    core = Tokenizer(models.WordLevel(ids, "oh"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="</s>")
    tokenizer.chat_template = "{% for it in messages %}{{ it.content }}{% endfor %} :"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
