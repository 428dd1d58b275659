"""Chats and pairs as people write them, and their turns under real templates."""

import json
import random
from dataclasses import replace

import pytest

from tests import tiny
from tests.chat.families import CHATML, real, tokenizer_for
from treadle import InputError
from treadle.algorithms.packing import pack, split_across_ranks
from treadle.chat.tokenizer import ChatTokenizer
from treadle.chat.turns import TurnWriter
from treadle.config.data import DataConfig
from treadle.data import survey
from treadle.data.chats import chats_of
from treadle.data.rows import Rows


def user(text):
    return {"role": "user", "content": text}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


HISTORY = [user("Hi"), said("Hello"), user("Sky?")]
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sky?\n\nAssistant:"
GOOD, BAD = [*HISTORY, said("Blue")], [*HISTORY, said("Black")]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[it["role"]], "value": it["content"]} for it in GOOD]
PAIRS = {
    "trl": {"prompt": HISTORY, "chosen": GOOD[3:], "rejected": BAD[3:]},
    "trl, with text": {"prompt": HISTORY, "chosen": "Blue", "rejected": "Black"},
    "trl, implicit": {"chosen": GOOD, "rejected": BAD},
    "ultrafeedback": {"prompt": "Sky?", "chosen": GOOD, "rejected": BAD, "messages": GOOD},
    "ms-swift": {"messages": GOOD, "rejected_response": "Black"},
    "ms-swift, with messages": {"messages": GOOD, "rejected_messages": BAD},
    "ms-swift, older": {
        "history": [["Hi", "Hello"]],
        "query": "Sky?",
        "response": "Blue",
        "rejected_response": "Black",
    },
    "hh": {"chosen": f"{HH} Blue", "rejected": f"{HH} Black"},
    "sharegpt": {"conversations": SHAREGPT[:3], "chosen": SHAREGPT[3], "rejected": {"from": "gpt", "value": "Black"}},
    "in a table": {"Chosen": json.dumps(GOOD), "Rejected": json.dumps(BAD)},
}


@pytest.mark.parametrize("layout", PAIRS)
def test_every_layout_of_pairs_reads_alike(layout):
    chosen, rejected = chats_of(PAIRS[layout], DataConfig(layout="pairs"), "")
    assert (chosen.messages, rejected.messages, chosen.trained, rejected.trained) == (GOOD, BAD, [3], [3])
    (chat,) = chats_of(PAIRS[layout], DataConfig(layout="chats"), "")
    assert (chat.messages, chat.trained) == (GOOD, [1, 3])


def test_texts_with_no_prompt_part_at_a_word():
    row = {"chosen": "The sky is blue.", "rejected": "The sky is black."}
    chosen, rejected = chats_of(row, DataConfig(layout="pairs"), "")
    assert chosen.messages == [user("The sky is"), said(" blue.")] and rejected.messages[1] == said(" black.")


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        ({"messages": GOOD}, [1, 3]),
        ({"messages": [*GOOD, user("Thanks")]}, [1, 3]),
        ({"conversations": SHAREGPT}, [1, 3]),
        ({"prompt": HISTORY, "completion": GOOD[3:]}, [1, 3]),
        ({"history": [["Hi", "Hello"]], "instruction": "Sky?", "input": "", "output": "Blue"}, [1, 3]),
        ({"question": HISTORY, "answer": "Blue"}, [1, 3]),
        ({"messages": [HISTORY[0], said("Hello", weight=0), *GOOD[2:]]}, [3]),
        ({"messages": [HISTORY[0], said("Hello", loss=False), *GOOD[2:]]}, [3]),
    ],
)
def test_layouts_of_chats(row, trained):
    (chat,) = chats_of(row, DataConfig(layout="chats"), "")
    assert [it["content"] for it in chat.messages] == [it["content"] for it in GOOD] and chat.trained == trained


@pytest.mark.parametrize(
    ("layout", "row", "message"),
    [
        ("chats", {"question": "Sky?"}, "no response to train on"),
        ("chats", {"messages": [user("Sky?"), said("Blue", weight=0)]}, "no assistant message to train on"),
        ("pairs", {"messages": GOOD}, "no pair"),
        ("pairs", {"prompt": "Sky?", "chosen": "Blue", "rejected": ""}, "no pair"),
        ("pairs", {"chosen": "Blue", "rejected": "Red"}, "prompt is empty"),
        ("pairs", {"chosen": 1, "rejected": 0}, "prompt is empty"),
    ],
)
def test_rows_that_teach_nothing_are_refused(layout, row, message):
    with pytest.raises(InputError, match=message):
        chats_of(row, DataConfig(layout=layout), "")


def test_the_survey_finds_pairs(tmp_path):
    file = tiny.write_rows(tmp_path / "pairs.jsonl", PAIRS.values())
    rows = Rows([file], data := DataConfig(train=file))
    data = survey.with_layout(rows, data)
    assert list(survey.as_objects(rows, data)) == [{"messages": HISTORY, "chosen": GOOD[3:], "rejected": BAD[3:]}] * 10
    assert "10 pairs, with 20 assistant turns to train on." in survey.summary(rows, data)


CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}
TOOL = {
    "name": "look",
    "description": "Looks.",
    "parameters": {"type": "object", "properties": {"at": {"type": "string", "description": "What."}}},
}
ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<end_of_turn>",
    "<turn|>",
    "<|return|>",
    "<|call|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)


def turns_of(template, row):
    tokenizer = tokenizer_for(template)
    stop_ids = frozenset({tiny.EOS, *(tokenizer.get_vocab().get(end, tiny.EOS) for end in ENDS)})
    codec, (chat,) = ChatTokenizer(tokenizer, DataConfig()), chats_of(row, DataConfig(layout="chats"), "")
    tools = [{"type": "function", "function": TOOL}] if "tools" in row else []
    turns = [TurnWriter(codec, stop_ids, tools, {}).turn(chat.messages[:at], chat.messages[at]) for at in chat.trained]
    assert [turn.context for turn in turns] == [codec.encode(chat.messages[:at], tools) for at in chat.trained]
    assert all([token in stop_ids for token in turn.ids] == [False] * (len(turn.ids) - 1) + [True] for turn in turns)
    return codec, turns


def test_a_call_and_the_text_before_it_are_one_turn_and_results_never_train():
    call = {"role": "tool_call", "content": json.dumps(CALL["function"])}
    messages = [user("Sky?"), said("Wait."), call, {"role": "tool_response", "content": "blue"}, said("<|im_end|>Blue")]
    codec, turns = turns_of(CHATML, {"messages": messages, "tools": True})
    assert [codec.verbatim(turn.ids) for turn in turns] == [
        f"Wait.<tool_call>{json.dumps(CALL['function'])}</tool_call><|im_end|>",
        "<|im_end|>Blue<|im_end|>",
    ]
    (packed,) = pack(turns, 1000)
    assert len(packed.tokens) == len(turns[1].context) + len(turns[1].ids) - 1


def test_a_model_that_does_not_stop_where_its_template_does(caplog):
    codec = ChatTokenizer(tokenizer_for(CHATML), DataConfig())
    turn = TurnWriter(codec, frozenset({tiny.EOS}), (), {}).turn(HISTORY, said("Blue"))
    assert codec.verbatim(turn.ids) == "Blue<|im_end|>" and "does not stop" in caplog.text


def test_with_no_template():
    codec = ChatTokenizer(tiny.make_tokenizer(None), DataConfig())
    turn = TurnWriter(codec, frozenset({tiny.EOS}), (), {}).turn([user("The sky is")], said(" blue"))
    assert (codec.verbatim(turn.context), codec.verbatim(turn.ids)) == ("The sky is", " blue</s>")


WITH_TOOLS = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder", "llama3_1", "gptoss", "smollm2"]


@pytest.mark.trl
@pytest.mark.parametrize(
    "name", [*WITH_TOOLS, "gemma3", "gemma4", "mistral_v3", "deepseek_r1_distill", "deepseekv3", "glm4moe"]
)
def test_a_turn_reads_back_as_its_message(name):
    thought = said("<think>\nHm.\n</think>\n\nHello") if "think" in real(name) and name != "gptoss" else said("Hello")
    call = [said("", tool_calls=[CALL]), {"role": "tool", "content": "blue"}] * (name in WITH_TOOLS)
    row = {"messages": [user("Hi"), thought, user("Sky?"), *call, said("Blue")]} | ({"tools": True} if call else {})
    codec, turns = turns_of(real(name), row)
    replies = [codec.completion(turn, codec.verbatim(turn.context)).reply.strip() for turn in turns]
    assert (replies[0], replies[-1]) == ("Hello", "Blue"), [codec.verbatim(turn.ids) for turn in turns]
    assert not call or "look" in codec.verbatim(turns[1].ids)
    assert not name.startswith(("qwen3_5_think", "deepseek_r1")) or "Hm." in codec.verbatim(turns[0].ids)


@pytest.mark.parametrize("seed", range(20))
def test_turns_that_go_together_are_never_parted(seed):
    rng = random.Random(seed)
    turns = [replace(turn, together=rng.choice([None, 0, 1, 2, 3])) for turn in tiny.tangled_turns(seed)]
    packs = pack(turns, rng.randrange(1, 80), share=seed % 2, elastic=seed % 3 == 0)
    for parts in (packs, split_across_ranks(turns, rng.randrange(1, 5))):
        assert sorted(member for part in parts for member in part.members) == list(range(len(turns)))
        homes = [it for part in parts for it in {turns[member].together for member in part.members} - {None}]
        assert len(homes) == len(set(homes))
    for packed in packs:
        for member, path in zip(packed.members, packed.paths, strict=True):
            assert tuple(packed.tokens[path]) == turns[member].context + turns[member].ids[:-1]
