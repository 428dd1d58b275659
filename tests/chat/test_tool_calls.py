"""Each family's tool calls: the reader reads what its template writes, and the next prompt goes on from there."""

import json
import re
from dataclasses import replace
from typing import get_args

import pytest

from tests import tiny
from tests.chat.families import KIMI, real, tokenizer_for
from tests.gateway.scripted import ADD, Scripted
from treadle.chat.conversation import Conversation
from treadle.chat.formats import CALL_FORMATS, format_of
from treadle.chat.replies import Reply, ReplyReader, ToolCall
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.data import DataConfig
from treadle.config.rollout import GatewayConfig
from treadle.records import shared_length

TEMPLATES = {
    "hermes": "qwen2_5 qwen3",
    "qwen_xml": "qwen3_coder qwen3_5_think qwen3_6 qwen3_8 qwen3_8_v2",
    "llama3": "llama3_1",
    "harmony": "gptoss",
    "glm": "glm4moe glm4_7 glm5_1 glm5_3",
    "mistral": "mistral_medium_3_5 mistral_large_4",
    "gemma4": "gemma4 gemma4_v5",
    "deepseek_v3": "deepseekv3_v2 deepseekv3_v4",
    "deepseek_v3_1": "deepseekv3_v5 deepseekv3_v6",
    "deepseek_v4_1": "deepseekv4_1_flash deepseekv4_1_flash_1017",
}
FORMATS = {name: form for form, names in TEMPLATES.items() for name in names.split()} | {"kimi": "kimi"}
FAMILIES = [pytest.param(name, marks=[pytest.mark.trl] * (name != "kimi")) for name in FORMATS]
ENDS = r"</s>|<\|(im_end|eot_id|call|observation)\|>|<\|tool_response>|<\uff5cend\u2581of\u2581sentence\uff5c>"
SCHEMAS = {
    "code": {"type": "string"},
    "zip": {"type": "string", "nullable": True},
    "exact": {"type": "boolean"},
    "count": {"type": "integer"},
    "where": {"type": "object", "properties": {"x": {"type": "array", "items": {"type": "number"}}}},
}
SCHEMAS = {name: schema | {"description": name} for name, schema in SCHEMAS.items()}
PARAMETERS = {"type": "object", "properties": SCHEMAS, "required": []}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": PARAMETERS}}, ADD]
ARGUMENTS = {"code": ' if a < b:\n  "é", {c: 1}', "count": 7, "exact": True, "where": {"x": [1.5]}, "zip": "75001"}
ASKED = [{"role": "user", "content": "Well?"}]


class Family:
    def __init__(self, name, special=True):
        self.tokenizer = tokenizer_for(KIMI if name == "kimi" else real(name), special)
        self.codec = ChatTokenizer(self.tokenizer, DataConfig(train="t"))
        self.form = FORMATS[name]
        one = self.form in ("llama3", "harmony")
        self.calls = (ToolCall("look", ARGUMENTS), ToolCall("add", {}))[: 1 if one else 2]

    def exchange(self, calls, start=0, **more):
        """An assistant's message and the results, as an agent sends them back."""
        made = [{"id": f"call0000{at}", "type": "function", "function": vars(it)} for at, it in enumerate(calls, start)]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": f"Result {call['id'][-1]}"} for call in made]
        return [{"role": "assistant", "content": "", "tool_calls": made, **more}, *results]

    def written(self, exchange):
        """The reply in the template's own words, up to the token that ends it."""
        asked, whole = (self.codec.render(ASKED + rest, TOOLS) for rest in ([], exchange))
        text = whole[shared_length(asked, whole) :]
        end = re.search(ENDS, text)
        return text[: end.start()], self.codec.continuation(end[0])

    def play(self, conversation, messages, text, end):
        context = conversation.context(conversation.render(messages, TOOLS))
        turn = tiny.turn(context.ids, self.codec.continuation(text) + end)
        reader = replace(self.codec.reader(context.text), tools=TOOLS)
        reply = reader.whole(self.codec.readable(turn.ids, frozenset(end)))
        conversation.remember(context, turn, reply, "", frozenset(end))
        return turn, reply


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_an_episode_of_calls_is_one_sequence(name, special):
    """The agent makes the same calls twice, for different reasons, and does not send the reasoning back."""
    family = Family(name, special)
    assert family.codec.format.calls is CALL_FORMATS[family.form]
    conversation, messages, earlier = Conversation(family.codec, 100_000), list(ASKED), ()
    for at, reasoning in enumerate(["First.", "Second.", "Third."]):
        text, end = family.written(family.exchange(family.calls, reasoning_content=reasoning))
        turn, reply = family.play(conversation, messages, text, end)
        assert reply == Reply("", reasoning * (reasoning in text), family.calls)
        assert family.codec.verbatim(turn.context[: len(earlier)]) == family.codec.verbatim(earlier)
        assert family.codec.verbatim(turn.context).count("Result ") == at * len(family.calls)
        earlier = turn.context + turn.ids
        messages += family.exchange(reply.calls, 2 * at)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_gateway_reads_calls_whole_streamed_and_forced(name):
    family = Family(name)
    text, _ = family.written(family.exchange(family.calls, reasoning_content="Hm."))
    expected = [(call.name, call.arguments) for call in family.calls]

    def calls_in(message):
        return [(it.function.name, json.loads(it.function.arguments)) for it in message.tool_calls]

    with Scripted(family.tokenizer, context=20_000) as gateway:
        create, options = gateway.client().chat.completions.create, {"model": "m", "messages": ASKED, "tools": TOOLS}
        gateway.say_tokens(text)
        assert calls_in(create(**options, max_tokens=2000).choices[0].message) == expected
        deltas = [chunk.choices[0].delta for chunk in create(**options, max_tokens=2000, stream=True)]
        assert [call for it in deltas if it.tool_calls for call in calls_in(it)] == expected
        assert not "".join(it.content or "" for it in deltas)
        if family.form != "harmony":  # Its template orders a call's header otherwise than the model does.
            named = CALL_FORMATS[family.form].named.replace("NAME", "look")
            gateway.say_tokens(text[text.index(named) + len(named) :])
            forced = {"type": "function", "function": {"name": "look"}}
            assert calls_in(create(**options, max_tokens=2000, tool_choice=forced).choices[0].message) == expected


@pytest.mark.trl
@pytest.mark.parametrize("name", ["qwen3_8", "deepseekv4_1_flash"])
@pytest.mark.parametrize("sent_back", [True, False])
def test_a_history_keeps_its_reasoning_where_the_template_does(name, sent_back):
    family = Family(name)
    conversation, messages, full = Conversation(family.codec, 100_000), list(ASKED), list(ASKED)
    for reasoning in ("First.", "Second."):
        said = {"role": "assistant", "content": "Left", "reasoning_content": reasoning}
        family.play(conversation, messages, *family.written([said]))
        messages += [said if sent_back else {"role": "assistant", "content": "Left"}, *ASKED]
        full += [said, *ASKED]
    stock = family.tokenizer.apply_chat_template(full, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert conversation.render(messages, TOOLS) == stock and "First." in stock


NO_SYSTEM = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('No') }}"
    "{% endif %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
)
DROPS_SYSTEM = "{% for m in messages if m.role != 'system' %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
TOOLLESS = ["gemma", "gemma3", "mistral", "mistral_v2", "mistral_v3", "phi3", "deepseek_r1_distill"]


@pytest.mark.parametrize(
    "template",
    [NO_SYSTEM, DROPS_SYSTEM, *(pytest.param(name, marks=pytest.mark.trl) for name in TOOLLESS)],
    ids=["refuses", "drops", *TOOLLESS],
)
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_template_without_tools_or_a_system_role_can_use_tools(template, system):
    codec = ChatTokenizer(tokenizer_for(real(template) if template in TOOLLESS else template), DataConfig(train="t"))
    family = Family("kimi")
    text = codec.render([*system, *ASKED, *family.exchange(family.calls)], TOOLS)
    parts = [*(it["content"] for it in system), "Looks.", "Well?", '{"name": "add", "arg', "Result 0", "Result 1"]
    assert re.search(".*".join(map(re.escape, parts)), text, re.DOTALL)
    assert codec.format.calls is CALL_FORMATS["hermes"]


def test_kimis_history_names_its_calls_as_the_model_does():
    family = Family("kimi")
    text = family.codec.render([*ASKED, *family.exchange(family.calls)], TOOLS)
    assert re.findall(r"functions\.\w+:\d", text) == ["functions.look:0", "functions.add:1"] * 2


def deepseek(text):
    return re.sub(r"<(\w+( \w+)+)>", lambda it: "<\uff5c" + it[1].replace(" ", "\u2581") + "\uff5c>", text)


# What starts the calls, one of them, and what ends them.
SPELLINGS = {
    "qwen_xml": ("", "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>", ""),
    "glm": ("", "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", ""),
    "mistral": ("", '[TOOL_CALLS]add[CALL_ID]abcdefghi[ARGS]{"a": 1}', ""),
    "mistral_json": (
        '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}}, ',
        "",
        '{"name": "add", "arguments": {"a": 1}}]',
    ),
    "gemma4": ("", "<|tool_call>call:add{a:1}<tool_call|>", ""),
    "deepseek_v3": (
        "<tool calls begin>",
        '<tool call begin>function<tool sep>add\n```json\n{"a": 1}\n```<tool call end>\n',
        "<tool calls end>",
    ),
    "deepseek_v3_1": (
        "<tool calls begin>",
        '<tool call begin>add<tool sep>{"a": 1}<tool call end>',
        "<tool calls end>",
    ),
    "deepseek_v4_1": (
        "<~ calls>\n",
        '<~ invoke name="add">\n<~ parameter name="a" string="false">1</~ parameter>\n</~ invoke>\n',
        "</~ calls>",
    ),
    "kimi": (
        "<|tool_calls_section_begin|>",
        '<|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|>',
        "<|tool_calls_section_end|>",
    ),
}


@pytest.mark.parametrize("form", SPELLINGS)
def test_calls_are_read_wherever_they_stand_and_one_that_is_cut_off_is_handed_back(form):
    start, call, end = (deepseek(part).replace("~", "\uff5cDSML\uff5c") for part in SPELLINGS[form])
    reader, text = ReplyReader(format_of("", calls=form), tools=[ADD]), start + call * 2 + end
    for before in ("x" * length for length in range(512 - len(text), 513)):  # The parser is fed 512 at a time.
        assert reader.whole(before + text) == Reply(before, "", (ToolCall("add", {"a": 1}),) * 2)
    cut = text[: text.index("1")]
    assert reader.whole(cut) == Reply(cut, malformed=True)
    assert {reader.so_far("So." + text[:length]).content for length in range(len(text))} == {"So."}


def test_the_config_can_name_each_format():
    assert get_args(GatewayConfig.model_fields["tool_format"].annotation) == ("auto", *CALL_FORMATS)
