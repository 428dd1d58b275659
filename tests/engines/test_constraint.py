"""Constrained decoding: replies follow their schemas, and the trainer's distribution is the one that was sampled."""

import json
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import torch

from tests import tiny
from tests.chat.families import CHATML, tokenizer_for
from tests.engines.test_builtin import Bench
from treadle import Batch, Config, InputError
from treadle.chat.formats import CALL_FORMATS
from treadle.chat.grammar import grammar_of
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.data import DataConfig
from treadle.engines.constraint import Constraint
from treadle.launch.specs import trainer_spec
from treadle.model import head
from treadle.records import Request
from treadle.trainer.torch.rank import TrainerRank

STOP = frozenset({tiny.EOS})
PROPERTIES = {"n": {"type": "integer", "minimum": 0, "maximum": 99}, "hue": {"enum": ["red", "blue"]}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["n", "hue"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "paint", "parameters": SCHEMA, "strict": True}},
    {"type": "function", "function": {"name": "any", "parameters": SCHEMA}},
]


def requests(count, max_tokens=30, schema=SCHEMA):
    """The first has no grammar."""
    grammar = grammar_of(ChatTokenizer(tiny.make_tokenizer(), DataConfig()), schema, (), "")
    grammars = [None, *[grammar] * (count - 1)]
    return [Request(str(n), (5, 6), n, max_tokens, 0.7, stop_ids=STOP, grammar=it) for n, it in enumerate(grammars)]


def restricted_logprobs(model, turn):
    logprobs = tiny.stock_distributions(model, turn.context, turn.ids, 0.7)
    if turn.allowed:
        bits = np.unpackbits(np.array([list(it) for it in turn.allowed], np.uint8), axis=1, bitorder="little")
        logprobs = logprobs.masked_fill(torch.tensor(bits == 0), -torch.inf).log_softmax(1)
    return logprobs[range(len(turn.ids)), list(turn.ids)]


@pytest.mark.parametrize("family", ["gemma2", "bloom"])
def test_replies_follow_the_schema_and_train_as_they_were_sampled(model_of, family, monkeypatch):
    monkeypatch.setattr(head, "tile_elements", lambda _: 1)  # Two slices of the vocabulary, and one has no allowed id.
    bench = Bench(model_of(family))
    turns = bench.generate(requests(5))
    assert turns[0].ids == bench.generate(requests(1))[0].ids and len({turn.ids for turn in turns}) > 3
    for turn in turns[1:]:
        jsonschema.validate(json.loads(bench.text(turn.ids[:-1])), SCHEMA)
    config = Config(model=model_of(family), data={"train": "a"}, rewards="f1", sampling={"temperature": 0.7})
    rank, model = TrainerRank(trainer_spec(config, 1)), tiny.stock(model_of(family))
    sampled = [logprob for turn in turns for logprob in turn.logprobs]
    batch = Batch(tuple(turns), {"weight": np.ones(len(sampled), np.float32)})
    _, scores = rank.backward(batch, lambda scores, _: scores.logprob + 0 * scores.entropy)()
    expected = torch.cat([restricted_logprobs(model, turn) for turn in turns])
    assert scores.logprob == pytest.approx(sampled, abs=1e-4) and sampled == pytest.approx(expected.tolist(), abs=1e-4)
    assert scores.entropy[len(turns[0].ids)] == pytest.approx(0, abs=1e-6)  # Only `{` can come first.
    expected.sum().backward()
    ours, theirs = ({name: it.grad for name, it in one.named_parameters()} for one in (rank.policy.model, model))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3)


def test_a_reply_that_comes_in_pieces_is_the_same(model_of):
    bench, request = Bench(model_of("llama")), requests(2)[1]
    (whole,), (begun,) = bench.generate([request]), bench.generate([replace(request, max_tokens=7)])
    (rest,) = bench.generate([replace(request, begun=begun)])
    assert (rest.ids, rest.allowed) == (whole.ids, whole.allowed)


def test_the_gpus_runner_draws_the_same(kernel_device, model_of, monkeypatch):
    asked = [replace(it, alternatives=2) for it in requests(3, 4, {"type": "integer", "minimum": 1, "maximum": 99})]
    ours = Bench(model_of("llama"), kernel_device).generate(asked)
    monkeypatch.setenv("TREADLE_KERNELS", "torch")
    for turn, plain in zip(ours, Bench(model_of("llama")).generate(asked), strict=True):
        assert (turn.ids, turn.allowed) == (plain.ids, plain.allowed)
        assert turn.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
        assert [top[0][0] for top in turn.alternatives] == [top[0][0] for top in plain.alternatives]


def accepts(text, schema=None, tools=(), prompt="", opening="", calls="hermes"):
    """Whether a model could write it, and then stop."""
    tokenizer = tokenizer_for(CHATML + "".join(it.named for it in CALL_FORMATS.values()))
    tokenizer.chat_template = CHATML
    tokenizer.add_tokens(["<tool_call>", "}}", ">\n"])
    codec = ChatTokenizer(tokenizer, DataConfig(), calls)
    grammar = grammar_of(codec, schema, tools, prompt, opening)
    constraint = Constraint(Request("", (), 0, 1, stop_ids=STOP, grammar=grammar), tokenizer, len(tokenizer))
    ids = [*tokenizer.encode(text), tiny.EOS]
    masks = ((constraint.allowed(ids[:at]), token) for at, token in enumerate(ids))
    return all(mask is None or mask[token // 8] >> token % 8 & 1 for mask, token in masks)


GOOD, BAD = '{"n": 7, "hue": "red"}', '{"n": 7, "hue": "green"}'


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "options", "allowed"),
    [
        (GOOD, {"schema": SCHEMA}, True),
        (BAD, {"schema": SCHEMA}, False),
        (GOOD[:-1], {"schema": SCHEMA}, False),
        (GOOD + ".", {"schema": SCHEMA}, False),
        (f"Hm {BAD}</think>\n\n{GOOD}", {"schema": SCHEMA, "prompt": "a:<think>\n"}, True),
        (f"Hm</think>{BAD}", {"schema": SCHEMA, "prompt": "a:<think>\n"}, False),
        ("No call.", {"tools": TOOLS}, True),
        (f"So: {call('paint', GOOD)}\n{call('any', BAD)} Done.", {"tools": TOOLS}, True),
        (f"{call('any', BAD)}{call('paint', BAD)}", {"tools": TOOLS}, False),
        (call("other", GOOD), {"tools": TOOLS}, False),
        (call("paint", GOOD), {"tools": TOOLS, "schema": SCHEMA}, True),
        (call("any", BAD), {"tools": TOOLS[1:], "schema": SCHEMA}, True),
        (GOOD, {"tools": TOOLS, "schema": SCHEMA}, True),
        ("Text.", {"tools": TOOLS, "schema": SCHEMA}, False),
        (f" {GOOD}}}", {"tools": TOOLS, "opening": '<tool_call>\n{"name": "paint", "arguments":'}, True),
        (f" {BAD}}}", {"tools": TOOLS, "opening": '<tool_call>\n{"name": "paint", "arguments":'}, False),
    ],
)
def test_what_may_be_written(text, options, allowed):
    assert accepts(text, **options) == allowed


@pytest.mark.parametrize("calls", [name for name, it in CALL_FORMATS.items() if "content_args" not in it.field])
def test_each_format_with_json_arguments(calls):
    header = CALL_FORMATS[calls].named.replace("NAME", "paint")
    assert [accepts(header + it, tools=TOOLS, calls=calls) for it in (GOOD, BAD)] == [True, False]


def test_qwens_xml():
    properties = PROPERTIES | {"why": {"type": ["string", "null"]}}
    tools = [{"function": {"name": "paint", "strict": True, "parameters": SCHEMA | {"properties": properties}}}]

    def written(**values):
        inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return accepts(
            f"<tool_call>\n<function=paint>\n{inner}</function>\n</tool_call>", tools=tools, calls="qwen_xml"
        )

    assert written(n=7, hue="red") and written(n=7, hue="red", why="a\n<b>")
    assert not (written(n=100, hue="red") or written(n=7, hue="green") or written(hue="red"))


@pytest.mark.parametrize("schema", [{"type": "colour"}, {"$ref": "http://127.0.0.1:9/a"}, {"enum": ["a" * 200_000]}])
def test_a_schema_that_cannot_be_followed_is_refused(schema):
    with pytest.raises(InputError, match=r"cannot be followed|over the limit"):
        requests(1, schema=schema)
