"""The gateway, through the real `openai` client."""

import json
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import strategies as st

from tests import tiny
from tests.chat.families import CHATML
from tests.fuzzing import fuzz
from tests.gateway.scripted import ADD, CONTEXT, Scripted
from tests.processes import eventually
from treadle.gateway import app
from treadle.gateway.chat_api import ChatBody

HELLO = {"model": "whatever", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def gateway():
    with Scripted(max_requests=3) as gateway:
        yield gateway


def raw(gateway, route, body=None, **headers):
    request = urllib.request.Request(gateway.url.removesuffix("/v1") + route, body, headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]["message"]


def streamed(client, **options):
    with client.chat.completions.stream(**HELLO, stream_options={"include_usage": True}, **options) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        return pieces, stream.current_completion_snapshot


@pytest.mark.parametrize(
    ("said", "options", "content", "reason"),
    [
        ("Grüße, 世界 🌍! And so on.", {}, "Grüße, 世界 🌍! And so on.", "stop"),
        ("one two END three", {"stop": ["END", "tw0"]}, "one two ", "stop"),
        ("abcdefghijkl", {"max_completion_tokens": 9}, "abcdefghi", "length"),
        ("<think>Hm.</think>\nYes, surely so.", {}, "Yes, surely so.", "stop"),
    ],
)
def test_whole_and_streamed_say_the_same(gateway, said, options, content, reason):
    gateway.say(said)
    whole = gateway.client().chat.completions.create(**HELLO, n=2, logprobs=True, **options)
    pieces, joined = streamed(gateway.client(), n=2, logprobs=True, **options)
    assert len(pieces) > 4 and "\ufffd" not in "".join(pieces)
    for response in (whole, joined):
        assert [(it.index, it.message.content, it.finish_reason) for it in response.choices] == [
            (n, content, reason) for n in (0, 1)
        ]
        assert response.usage.prompt_tokens == 7
        assert response.usage.completion_tokens == 2 * len(response.choices[1].logprobs.content)
        assert getattr(response.choices[0].message, "reasoning_content", None) == ("Hm." if "think" in said else None)


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (tiny.TEMPLATE, '<tool_call>\n{"name":"add" ,"arguments": {"a": 1, "b": "2"}}\n</tool_call>'),
        (tiny.TEMPLATE + "{# tools ipython #}", '{"name": "add", "parameters": {"a": 1, "b": "2"}}'),
        (
            tiny.TEMPLATE + "{# tools <function= #}",
            "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
    ids=["hermes", "llama3", "qwen_xml"],
)
def test_tool_calls(template, said):
    with Scripted(tiny.make_tokenizer(template)) as gateway:
        gateway.say(said)
        client = gateway.client()
        for response in (
            client.chat.completions.create(**HELLO, tools=[ADD]),
            streamed(client, tools=[ADD | {"function": ADD["function"] | {"strict": True}}])[1],
        ):
            ((call,), choice) = response.choices[0].message.tool_calls, response.choices[0]
            assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1, "b": "2"})
            assert choice.finish_reason == "tool_calls" and not choice.message.content
        gateway.say(broken := said[:30])
        choice = client.chat.completions.create(**HELLO, tools=[ADD]).choices[0]
        assert (choice.message.content, choice.message.tool_calls, choice.malformed_tool_call) == (broken, None, True)


def test_a_named_tool_is_written_for_the_model(gateway):
    gateway.say(' {"a": 5}}</tool_call>')
    named = {"type": "function", "function": {"name": "add"}}
    (call,) = (
        gateway.client().chat.completions.create(**HELLO, tools=[ADD], tool_choice=named).choices[0].message.tool_calls
    )
    assert (call.function.name, call.function.arguments) == ("add", '{"a": 5}')


def test_text_completions_models_health_and_metrics(gateway):
    gateway.say("<think>ab")
    client = gateway.client()
    response = client.completions.create(model="x", prompt=["one", "three"], logprobs=0)
    assert [it.text for it in response.choices] == ["<think>ab"] * 2 and response.usage.prompt_tokens == 8
    assert response.choices[0].logprobs.text_offset[:3] == [0, 1, 2]
    assert (
        "".join(it.choices[0].text for it in client.completions.create(model="x", prompt=[5, 6], stream=True))
        == "<think>ab"
    )
    assert [model.id for model in client.models.list()] == ["tiny"] and raw(gateway, "/health")[0] == 200
    assert 'treadle_replica_version{replica="rollout-0"} 3.0\n' in raw(gateway, "/metrics")[1]
    assert json.loads(raw(gateway, "/v1/services")[1])["data"][0]["state"] == "up"


@pytest.mark.parametrize("stream", [False, True])
def test_echo_and_token_ids(gateway, stream):
    def chunks(response):
        return list(response) if stream else [response]

    gateway.say("abcdef")
    client, options = gateway.client(), {"stream": stream, "extra_body": {"return_token_ids": True, "echo": True}}
    chat = chunks(client.chat.completions.create(**HELLO, **options))
    assert tuple(chat[0].prompt_token_ids) == gateway.context
    text = chunks(client.completions.create(model="m", prompt="one ", **options))
    assert tuple(text[0].choices[0].prompt_token_ids) == gateway.context
    assert "".join(it.choices[0].text for it in text) == "one abcdef"
    for response in (chat, text):
        assert tuple(token for it in response for token in it.choices[0].token_ids) == gateway.ids
    with pytest.raises(openai.BadRequestError, match="echo cannot go with logprobs"):
        client.completions.create(model="m", prompt="one", logprobs=0, **options)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{not json", 400, "Invalid JSON"),
        (b"[" * 100_000, 400, "Invalid JSON"),
        (b"[]", 400, "The body"),
        (HELLO | {"presence_penalty": 1}, 400, "presence_penalty: This parameter"),
        (HELLO | {"n": 10**6}, 400, "n: "),
        (HELLO | {"tools": [{"type": "function"}]}, 400, "function"),
        (HELLO | {"tool_choice": "required"}, 400, "not in tools"),
        (HELLO | {"max_tokens": CONTEXT}, 400, "maximum context length"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Invalid JSON"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages.0.content"),
        ({"messages": [{"role": "user", "content": "x" * 10**7}]}, 400, "context length"),
        ({"messages": [1] * 2_000_000}, 400, "4,096 messages"),
        ({"messages": HELLO["messages"] * 4097}, 400, "at most 4096"),
        (b"[" + b"[]," * 2_000_000, 400, "brackets and colons"),
        (HELLO | {"tools": [json.loads('{"a":' * 100 + "1" + "}" * 100)]}, 400, "nested too deeply"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": 1}]}]}, 400, "needs a `function`"),
    ],
    ids=range(17),
)
def test_bad_requests(gateway, body, status, message):
    found = raw(gateway, "/v1/chat/completions", body if isinstance(body, bytes) else json.dumps(body).encode())
    assert found[0] == status and message in found[1]


def test_an_oversized_body_an_unknown_route_and_a_wrong_key(gateway):
    assert raw(gateway, "/v1/completions", b"{}", **{"Content-Length": str(10**9)})[0] == 413
    assert raw(gateway, "/v1/embeddings", b"{}")[0] == 404
    with Scripted(key="secret") as locked:
        assert [raw(locked, route)[0] for route in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert locked.client("secret").models.list().data
        with pytest.raises(openai.AuthenticationError):
            locked.client("wrong").chat.completions.create(**HELLO)


def test_a_full_queue_gets_429_and_a_client_that_leaves_frees_its_place(gateway):
    gateway.say("ok")
    gateway.stalled, create = True, gateway.client().chat.completions.create
    with ThreadPoolExecutor() as threads:
        patient = threads.submit(create, **HELLO)
        leaving = [threads.submit(create, **HELLO, timeout=1.5, stream=stream) for stream in (False, True)]
        eventually(lambda: gateway.open == 3)
        with pytest.raises(openai.RateLimitError):
            create(**HELLO)
        assert all(isinstance(it.exception(), openai.APITimeoutError) for it in leaving)
        eventually(lambda: gateway.open == 1)
        gateway.stalled = False
        assert patient.result().choices[0].message.content == "ok"


def test_episodes_keep_apart_stop_at_their_limits_and_sample_as_the_config_says(gateway, caplog):
    gateway.say("abcdef")
    (first, ours), (second, theirs) = gateway.episode("a", turns=2), gateway.episode("b", tokens=3)
    for client in (ours, ours, theirs, gateway.client()):
        client.chat.completions.create(**HELLO, temperature=0)
    for client in (ours, theirs):
        with pytest.raises(openai.BadRequestError, match="has used all"):
            client.chat.completions.create(**HELLO)
    assert [[len(turn.ids) for turn in it.turns.values()] for it in (first, second)] == [[7, 7], [3]]
    assert caplog.text.count("The agent sets temperature") == 1
    del gateway.routes.sessions["episode-a"]
    with pytest.raises(openai.AuthenticationError):
        ours.chat.completions.create(**HELLO)


def test_while_a_large_request_is_templated_others_are_answered(monkeypatch):
    monkeypatch.setattr(app, "MAX_WAITING", 500_000)
    large = json.dumps({"messages": [{"role": "user", "content": "x" * 400_000}]}).encode()
    with Scripted() as gateway, ThreadPoolExecutor() as threads:
        begun, may_end, render = threading.Event(), threading.Event(), gateway.codec.render

        def stalling(messages, *others, **options):
            if len(messages[0]["content"]) > 100:
                begun.set()
                may_end.wait(60)
            return render(messages, *others, **options)

        gateway.codec.render = stalling
        gateway.say("ok")
        first = threads.submit(raw, gateway, "/v1/chat/completions", large)
        assert begun.wait(60) and raw(gateway, "/health")[0] == 200
        assert gateway.client().chat.completions.create(**HELLO).choices[0].message.content == "ok"
        assert raw(gateway, "/v1/chat/completions", large * 3)[0] == 429
        may_end.set()
        assert first.result()[0] == raw(gateway, "/v1/chat/completions", large)[0] == 400


WORDS = "role content user assistant tool system tool_calls function name arguments type text parameters properties id"
TEXT = st.sampled_from([*WORDS.split(), "", "{}", "[1]", '{"a": "\\ud83d"}', "</s>", "required"]) | st.text(max_size=4)
ANY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)
FUNCTION = st.fixed_dictionaries({"name": TEXT}, optional={"arguments": ANY, "parameters": ANY})
TOOL = st.fixed_dictionaries({"type": st.just("function"), "function": FUNCTION}, optional={"id": ANY})
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "developer", "user", "assistant", "tool"])},
    optional={"content": TEXT | ANY, "tool_calls": st.lists(TOOL | ANY, max_size=2), "thinking": ANY},
)
OPTIONS = st.dictionaries(st.sampled_from([*ChatBody.model_fields, "prompt"]), st.integers(0, 3) | ANY, max_size=1)
CHAT = st.fixed_dictionaries(
    {"messages": st.lists(MESSAGE, min_size=1, max_size=3)},
    optional={"tools": st.lists(TOOL, max_size=2), "tool_choice": TOOL | st.sampled_from(["required", "none"])},
)


@pytest.fixture(scope="module", params=[tiny.TEMPLATE, CHATML + "{# <function= #}"], ids=["plain", "xml"])
def calling(request):
    with Scripted(tiny.make_tokenizer(request.param)) as gateway:
        gateway.say("<tool_call><function=id><parameter=id>1</parameter></function>")
        yield gateway


@fuzz(CHAT | st.fixed_dictionaries({"prompt": ANY}), OPTIONS)
def test_any_request_gets_a_reply_or_a_reason(calling, body, options):
    route = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    status, text = raw(calling, route, json.dumps(body | options).encode())
    assert status in (200, 400) and '"error"' not in text[:20]
