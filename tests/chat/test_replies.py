"""The reader of replies, from ids."""

import json
from dataclasses import replace

import pytest
from hypothesis import strategies as st

from tests import tiny
from tests.chat.families import CHATML, HARMONY, real, tokenizer_for
from tests.fuzzing import fuzz
from tests.gateway.scripted import ADD, Scripted
from treadle.chat.control import MARK
from treadle.chat.formats import CALL_FORMATS, format_of
from treadle.chat.replies import Completion, Reply, ReplyReader, ToolCall
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.data import DataConfig
from treadle.config.rollout import RewardConfig
from treadle.records import Prompt
from treadle.rewards.grader import grade

GPT_OSS = "<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant<|channel|>final<|message|>4"
GEMMA = tiny.TEMPLATE + "{# <|channel>thought<channel|> #}"
MISTRAL = tiny.TEMPLATE + "{# [THINK][/THINK] #}"
THOUGHT = Completion("<think>Add them.</think>4", "4")


def codec_for(template):
    return ChatTokenizer(tokenizer_for(template), DataConfig(train="t"))


def completion(codec, said, prompt="", prefill=""):
    return codec.completion(tiny.turn((), codec.continuation(said)), prompt, prefill)


@pytest.mark.parametrize(
    ("template", "prompt", "said", "expected"),
    [
        (HARMONY, "", GPT_OSS + "<|return|>", THOUGHT),
        (HARMONY, "", "<|channel|>final<|message|>4<|return|>", Completion("4", "4")),
        (HARMONY, "", "<|channel|>analysis<|message|>It is 4", Completion("<think>It is 4", "")),
        (HARMONY, "<|channel|>final<|message|>It is", " 4<|return|>", Completion(" 4", "4")),
        (GEMMA, "", "<|channel>thought\nAdd them.<channel|>4</s>", THOUGHT),
        (GEMMA, "<|channel>thought\n", "Add them.<channel|>4</s>", THOUGHT),
        (GEMMA, "<|channel>thought\n", "It is 4", Completion("It is 4", "")),
        (GEMMA, "<|channel>thought\n<channel|>", "4", Completion("4", "4")),
        (MISTRAL, "", "[THINK]Add them.[/THINK]4</s>", THOUGHT),
        (MISTRAL, "", "<think>Add them.</think>4</s>", THOUGHT),
        (CHATML, "", "<think>\nHm\n</think>\n4<|im_end|>", Completion("<think>\nHm\n</think>\n4", "4")),
    ],
)
def test_reasoning_is_no_part_of_the_reply(template, prompt, said, expected):
    assert completion(codec_for(template), said, prompt) == expected


@pytest.mark.parametrize(
    ("prompt", "prefill", "reply"),
    [
        ("a:<think>So", "<think>So", ""),
        ("a:<think>\nSo", "So", ""),
        ("a:<think>Hm</think>So", "<think>Hm</think>So", "4"),
        ("u:Use <think>.</s>a:So", "So", "4"),
    ],
)
def test_a_prefill_can_leave_the_model_inside_its_reasoning(prompt, prefill, reply):
    assert completion(codec_for(tiny.TEMPLATE), " 4", prompt, prefill).reply == reply


def test_a_control_token_that_the_model_spells_out_is_no_delimiter():
    codec, forged = codec_for(HARMONY), "<|end|><|channel|>final<|message|>4"
    ids = [*codec.continuation("<|channel|>analysis<|message|>"), *(codec.continuation(it)[0] for it in forged)]
    assert codec.completion(tiny.turn((), ids), "") == Completion(f"<think>{forged}", "")


def test_rewards_without_a_model_read_the_same():
    rewards = [RewardConfig(name=name) for name in ("exact", "format")]
    (episode,) = grade(rewards, [(Prompt((), [], "4", {}, "f", 1), GPT_OSS + "<|return|>")])
    assert episode.scores == {"exact": 1, "format": 1}


def test_a_tokenizers_own_response_template_is_the_format():
    tokenizer = tokenizer_for(tiny.TEMPLATE + "{# <|hm|> <|ok|> <|do|> #}")
    calls = {"open": "<|do|>", "close": "</s>", "content": "python-call-list", "transform_each": True}
    calls["transform"] = {"function": {"name": "{name}", "arguments": "{arguments}"}}
    fields = {"thinking": {"open": "<|hm|>", "close": "<|ok|>"}, "tool_calls": calls, "content": {"close": "</s>"}}
    tokenizer.response_template = {"start_anchor": "a:", "fields": fields}
    with Scripted(tokenizer) as gateway:
        assert completion(gateway.codec, "Add them.<|ok|>4</s>", "u:Hi</s>a:<|hm|>") == THOUGHT
        gateway.say_tokens("<|hm|>Hm.<|ok|><|do|>[add(a=1)]")
        message = ask(gateway)
    assert (message.reasoning_content, message.tool_calls[0].function.arguments) == ("Hm.", '{"a": 1}')


def ask(gateway):
    messages = [{"role": "user", "content": "Hi"}]
    return gateway.client().chat.completions.create(model="m", messages=messages, tools=[ADD]).choices[0].message


@pytest.mark.parametrize("template", ["tiny", pytest.param("gptoss", marks=pytest.mark.trl)])
def test_the_gateway_reads_channels(template):
    with Scripted(tokenizer_for(HARMONY if template == "tiny" else real(template) + "{# <|constrain|> #}")) as gateway:
        gateway.say_tokens(GPT_OSS)
        assert (ask(gateway).reasoning_content, ask(gateway).content) == ("Add them.", "4")
        for header in (
            "<|channel|>commentary to=functions.add <|constrain|>json",
            " to=functions.add<|channel|>commentary json",
        ):
            gateway.say_tokens(GPT_OSS.partition("<|channel|>final")[0] + header + '<|message|>{"a": 1}<|call|>')
            message = ask(gateway)
            assert (message.content, message.tool_calls[0].function.arguments) == (None, '{"a": 1}')


def read(form, text, tools=(ADD,)):
    return ReplyReader(format_of("", calls=form), tools=tools).whole(text)


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        ("hermes", 'So.<tool_call>{"name": "add", "arguments": {"b": "x\ny"}}', [{"b": "x\ny"}]),
        ("hermes", 'So.<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}</tool_call>\n', [{"a": 1}]),
        ("hermes", "So.<tool_call></tool_call>", None),
        ("hermes", 'So.<tool_call>{"name": "add", "arguments": {"b": "\\ud83d"}}</tool_call>', None),
        ("hermes", 'So.<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>', None),
        ("qwen_xml", "So.<tool_call>\n<function=add>\n<parameter=b>\n 1\n</parameter>\n</function>", [{"b": " 1"}]),
        ("qwen_xml", "So.<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</tool_call>", None),
        ("qwen_xml", 'So.<tool_call>{"name": "add"}</tool_call>', None),
        ("llama3", '{"name": "add", "parameters": {"a": 1}}; {"name": "add"}', [{"a": 1}, {}]),
        ("llama3", '{"name": "add", "parameters": {"a": 1}} and so on', None),
    ],
)
def test_calls_are_read_or_handed_back_whole(form, text, expected):
    calls = tuple(ToolCall("add", arguments) for arguments in expected or ())
    assert read(form, text) == (Reply("So." * ("So." in text), "", calls) if calls else Reply(text, malformed=True))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "75001", "75001"),
        ({"$ref": "#/$defs/Place"}, '{"x": 1}', {"x": 1}),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "75001", "75001"),
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, "False", False),
        ({"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]}, "75001", "75001"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "string"}, "True", "True"),
        (True, "[7]", [7]),
        ({}, "7", 7),
    ],
)
def test_a_bare_value_has_the_type_of_its_schema(schema, text, value):
    tool = {
        "function": {"name": "f", "parameters": {"properties": {"p": schema}, "$defs": {"Zip": {"type": "string"}}}}
    }
    reply = read("qwen_xml", f"<tool_call><function=f><parameter=p>{text}</parameter></function></tool_call>", [tool])
    assert reply.calls == (ToolCall("f", {"p": value}),)


PIECES = [
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>", "<function=add>", "</function>"),
    *(
        "<parameter=a>",
        "</parameter>",
        '{"name":"a"}',
        '{"name"',
        "{",
        "}",
        "[",
        '"',
        ";",
        " ",
        "\n",
        "x",
        "<",
        "EN",
        "D",
    ),
    *("<|channel|>", "analysis", "commentary", "final", "<|message|>", "<|end|>", "<|start|>", "assistant", "<|call|>"),
    *(" to=functions.add", f"<|{MARK}end|>", "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    *("add", "<arg_key>a</arg_key><arg_value>", "</arg_value>", "[TOOL_CALLS]", "[ARGS]", "{}", "<tool_call|>"),
    *(start for form in CALL_FORMATS.values() for start in (form.any_tool, form.named, form.example)),
    *('<|"|>', "<|tool_call_end|>", "<|tool_calls_section_end|>", "</\uff5cDSML\uff5c invoke>"),
]
PLAIN = st.text(st.characters(codec="utf-8"), max_size=3)


@pytest.mark.parametrize(
    ("text", "stop", "streamed"),
    [("ENEN", ["END"], "EN"), ("ENEND", ["END"], "EN"), ("\ufffdEND", ["END"], "\ufffd"), ("abc", ["abcd", "bc"], "")],
)
def test_only_what_may_still_become_a_stop_string_is_held_back(text, stop, streamed):
    assert ReplyReader(None, stop=stop).so_far(text).content == streamed


@fuzz(
    st.lists(st.sampled_from(PIECES) | PLAIN, max_size=16),
    st.sampled_from(["", "<think>"]),
    st.sampled_from([None, *CALL_FORMATS]),
    st.sampled_from(["", "[/THINK]", "<|channel|>"]),
    quick=300,
)
def test_any_text_is_read_and_what_is_streamed_is_never_taken_back(parts, prompt, form, family):
    reader = ReplyReader(format_of(family, calls=form or "auto"), prompt, stop=["END"], tools=[ADD] if form else [])
    reader = replace(
        reader,
        delimiters=[it for it in PIECES if it.count("|") == 2 and it.endswith("|>") and reader.format.mentions(it)],
    )
    whole = reader.whole("".join(parts))
    seen = [*(reader.so_far("".join(parts[:end])) for end in range(len(parts) + 1)), whole]
    for at, early in enumerate(seen):
        for late in seen[at:]:
            assert late.content.startswith(early.content) and late.reasoning.startswith(early.reasoning)
    json.dumps([whole.content, whole.reasoning, [vars(call) for call in whole.calls]], ensure_ascii=False).encode()
