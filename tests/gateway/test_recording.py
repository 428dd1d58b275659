"""Which ids a later turn starts with. The real templates come from TRL's package, so `make test-trl` runs those."""

import itertools
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests import tiny
from tests.gateway.scripted import ADD, Scripted
from tests.launch.test_train import again, rows
from treadle.algorithms.packing import pack

HERMES = '<tool_call>\n{"name":"add" ,  "arguments":{"a":1}}\n</tool_call>'
LLAMA = '{"name":"add" ,  "parameters":{"a":1}}'
REAL = [pytest.param(name, marks=pytest.mark.trl) for name in ("qwen2_5", "qwen3", "llama3_1", "llama3_2")]


def tokenizer_for(name):
    """`add` is one token, so a model that spells it out has not sampled the canonical split."""
    text = tiny.TEMPLATE if name == "tiny" else files("trl").joinpath(f"chat_templates/{name}.jinja").read_text()
    tokenizer = tiny.make_tokenizer(text)
    tokenizer.add_tokens(["add"])
    if name != "tiny":
        tokenizer.add_special_tokens({"eos_token": "<|eot_id|>" if "llama" in name else "<|im_end|>"})
    return tokenizer


def play(name, sayings, edit=lambda messages: None):
    with Scripted(tokenizer_for(name)) as gateway:
        (session, client), messages = gateway.episode(), [{"role": "user", "content": "Sum?"}]
        for said in sayings:
            gateway.say(said)
            messages.append(
                reply := client.chat.completions.create(model="m", messages=messages, tools=[ADD]).choices[0].message
            )
            results = [{"role": "tool", "tool_call_id": call.id, "content": "2"} for call in reply.tool_calls or ()]
            messages += results or [{"role": "user", "content": "Sure?"}]
            edit(messages)
    turns = list(session.turns.values())
    extends = [b.context[: len(a.context + a.ids)] == a.context + a.ids for a, b in itertools.pairwise(turns)]
    return extends, turns, gateway.codec.verbatim(turns[-1].context)


@pytest.mark.parametrize("name", ["tiny", *REAL])
def test_odd_json_and_an_odd_split_are_extended_and_computed_once(name):
    call = LLAMA if "llama" in name else HERMES
    extends, turns, last = play(name, [call, call, "Done."])
    assert extends == [True, True] and last.count(call) == 2
    (packed,) = pack(turns, 10**6)
    assert len(packed.tokens) == len(turns[-1].context + turns[-1].ids) - 1
    assert sorted(packed.targets) == sorted(token for turn in turns for token in turn.ids)


@pytest.mark.trl
def test_templates_that_rewrite_history_branch():
    thought = "<think>\nHm.\n</think>\n\n"
    extends, _, last = play("qwen3", [thought + HERMES, thought + "Two.", "Yes."])
    assert extends == [True, False] and "Hm." not in last
    assert play("llama3_1", [" Two. ", "Yes.", "Yes."])[0] == [False, True]


def test_an_agent_that_rewrites_history_branches():
    extends, _, last = play(
        "tiny", ["One.", "Two."], lambda messages: messages.__setitem__(1, {"role": "assistant", "content": "Other."})
    )
    assert extends == [False] and "Other." in last and "One." not in last


async def three_turns(row, client):
    messages = [{"role": "user", "content": row["question"]}]
    for turn in range(3):
        reply = (
            (await client.chat.completions.create(model="m", messages=messages, tools=[row["tool"]])).choices[0].message
        )
        messages += [reply, {"role": "user", "content": "Go on."} if turn else {"role": "tool", "content": "2"}]
    return len((reply.content or "").encode())


@pytest.mark.parametrize("name", ["tiny", *REAL])
def test_each_sampled_token_trains_once_in_its_own_context(config, tmp_path, name):
    model = tiny.save_model(tmp_path / "model", "qwen3")
    tokenizer_for(name).save_pretrained(model)
    tiny.write_rows(Path(config["data"]["train"]), [{"question": "Sum?", "tool": ADD}])
    result = again(config | {"model": model, "agent": three_turns, "rewards": []}, "run", "steps=1", "batch.prompts=1")
    stock, samples, losses = tiny.stock(model), rows(result, "samples"), []
    for sample in samples:
        assert (
            len(sample["turns"]) == 3
            and AutoTokenizer.from_pretrained(model).decode(sample["prompt_ids"]).count("Adds.") == 1
        )
        losses += [
            -sample["advantage"] * tiny.stock_logprobs(stock, t["prompt_ids"], t["completion_ids"])
            for t in sample["turns"]
        ]
    torch.cat(losses).mean().backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in stock.parameters()]).norm().item()
    assert (
        result.metrics[0]["grad_norm"] == pytest.approx(norm, rel=1e-4) != 0 and result.metrics[0]["logprob_gap"] < 1e-4
    )


def test_a_template_that_drops_old_thinking_branches():
    template = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    with Scripted(tiny.make_tokenizer(template)) as gateway:
        (session, client), messages = gateway.episode(), [{"role": "user", "content": "Sum?"}]
        for said in ("<think>Hm.</think>Two.", "Yes.", "Yes."):
            gateway.say(said)
            reply = client.chat.completions.create(model="m", messages=messages).choices[0].message
            messages += [reply, {"role": "user", "content": "Sure?"}]
    contexts = [gateway.codec.verbatim(turn.context) for turn in session.turns.values()]
    assert contexts[1:] == [
        "u:Sum?</s>a:Two.</s>u:Sure?</s>a:",
        "u:Sum?</s>a:Two.</s>u:Sure?</s>a:Yes.</s>u:Sure?</s>a:",
    ]
    (packed,) = pack(list(session.turns.values()), 10**6)
    assert sorted(packed.targets) == sorted(token for turn in session.turns.values() for token in turn.ids)
