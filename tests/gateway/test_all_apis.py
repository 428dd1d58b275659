"""Chat completions, responses and messages say and record the same, through their real clients."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from hypothesis import strategies as st

from tests import tiny, tiny_vision
from tests.chat.families import CHATML, real, tokenizer_for
from tests.fuzzing import fuzz
from tests.gateway.scripted import CONTEXT, Scripted
from tests.gateway.talks import TALKS, ChatTalk, Heard, MessagesTalk, ResponsesTalk
from tests.gateway.test_api import ANY, TEXT, raw
from tests.processes import eventually
from treadle.errors import RunError
from treadle.gateway.messages_api import MessagesBody
from treadle.gateway.responses_api import ResponsesBody
from treadle.images import images_in

HI = [{"role": "user", "content": "Hi"}]
CALLS = '<tool_call>{"name":"add" , "arguments":{"a":1}}</tool_call>'
CALLS += '<tool_call>{"name":"add","arguments":{"b":"é"}}</tool_call>'
SCRIPT = {
    f"<think>Hm.</think>I will add.{CALLS}": Heard("I will add.", "Hm.", [("add", {"a": 1}), ("add", {"b": "é"})]),
    CALLS: Heard("", "", [("add", {"a": 1}), ("add", {"b": "é"})]),
    "Grüße, 世界 🌍! Done.": Heard("Grüße, 世界 🌍! Done."),
    "<tool_call>{oops": Heard("<tool_call>{oops"),
    "": Heard(""),
    "<think>Well.</think>Yes.": Heard("Yes.", "Well."),
}
WAYS = list(itertools.product(TALKS, (False, True)))
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)


@pytest.fixture(scope="module")
def gateway():
    tokenizer = tokenizer_for(CHATML)
    tokenizer.eos_token = "<|im_end|>"
    with Scripted(tokenizer, max_requests=2) as gateway:
        yield gateway


def play(gateway, talk):
    heard = []
    for said in SCRIPT:
        gateway.say(said)
        heard.append(talk.tell("2 <|im_end|>"))
        assert heard[-1].tokens == (len(gateway.context), len(gateway.ids))
    assert heard == list(SCRIPT.values())


def test_every_api_records_the_same_tokens_and_each_turn_extends_the_last(gateway):
    recorded = []
    for kind, stream in WAYS:
        session, _ = gateway.episode()
        play(gateway, kind(gateway.url, "episode-one", stream))
        recorded.append(list(session.turns.values()))
    assert all(turns == recorded[0] for turns in recorded)
    for before, after in itertools.pairwise(recorded[0]):
        assert after.context[: len(before.context + before.ids)] == before.context + before.ids


@pytest.mark.parametrize("name", ["tiny", *(pytest.param(it, marks=pytest.mark.trl) for it in ("qwen3", "qwen2_5"))])
def test_outside_an_episode_every_api_makes_the_same_prompt(name):
    thinking = CHATML.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    with Scripted(tokenizer_for(thinking if name == "tiny" else real(name))) as gateway:
        prompts = set()
        for kind in TALKS:
            play(gateway, talk := kind(gateway.url))
            prompts.add(gateway.context)
            if kind is not ChatTalk:
                del talk.history[-2 if kind is ResponsesTalk else -1 :]
                assert talk.count() == len(gateway.context)
    assert len(prompts) == 1 and ("Hm." in gateway.codec.verbatim(gateway.context) or name != "tiny")


@pytest.mark.parametrize(("kind", "stream"), WAYS)
def test_limits_and_forced_tools(gateway, kind, stream):
    gateway.say("abcdefghijkl")
    talk = kind(gateway.url, stream=stream)
    assert talk.tell("Hi", **{talk.limit: 9}) == Heard("abcdefghi", cut=True)
    gateway.say(' {"a": 5}}</tool_call>')
    assert talk.tell("Hi", tool_choice=talk.forced("add")) == Heard("", calls=[("add", {"a": 5})])
    gateway.say('{"name": "add", "arguments": {}}</tool_call>')
    assert talk.tell("Hi", tool_choice=talk.forced(None)) == Heard("", calls=[("add", {})])
    with pytest.raises(REFUSED, match="not in tools"):
        talk.tell("Hi", tool_choice=talk.forced("mul"))


def test_pictures_from_users_and_tools(model_of):
    pictures = [tiny_vision.saved(tiny_vision.picture(seed)) for seed in range(2)]
    with Scripted(codec=tiny_vision.codec(model_of("qwen3_vl"))) as gateway:
        gateway.say('<tool_call>{"name": "add", "arguments": {}}</tool_call>')
        prompts = set()
        for talk in (kind(gateway.url) for kind in TALKS):
            for picture in pictures:
                talk.tell(["Here:", picture])
            prompts.add(gateway.context)
        linked = {"type": "image", "source": {"type": "url", "url": gateway.url}}
        with pytest.raises(anthropic.BadRequestError, match="fetches nothing"):
            talk.client.messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": [linked]}])
    assert [[image.data for _, image in images_in(prompt)] for prompt in prompts] == [pictures]


def test_what_only_messages_have(gateway):
    create = MessagesTalk(gateway.url).client.messages.create
    gateway.say("B) END more")
    begun = [*HI, {"role": "assistant", "content": "It is ("}]
    message = create(model="m", max_tokens=10 * CONTEXT, messages=begun, stop_sequences=["no", "END"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("B) ", "stop_sequence", "END")
    assert gateway.codec.verbatim(gateway.context).endswith("Hi<|im_end|>\n<|im_start|>assistant\nIt is (")
    gateway.say(CALLS)
    assert (
        len(MessagesTalk(gateway.url).tell("Hi", tool_choice={"type": "auto", "disable_parallel_tool_use": True}).calls)
        == 1
    )


def test_what_only_responses_have(gateway):
    gateway.say("<think>Hm.</think>" + "a" * 300)
    ours = gateway.episode()[1].responses.create(model="m", input="Hi", include=["message.output_text.logprobs"])
    assert (ours.status, ours.output[1].status, ours.usage.output_tokens) == ("completed", "incomplete", 200)
    assert len(ours.output[1].content[0].logprobs) == 200 and ours.usage.output_tokens_details.reasoning_tokens == 3
    assert gateway.episode()[1].responses.create(model="m", input="Hi", max_output_tokens=9).status == "incomplete"


def test_counting_takes_no_turn_and_goes_past_the_context(gateway):
    session, _ = gateway.episode(turns=1)
    for talk in (ResponsesTalk(gateway.url, "episode-one"), MessagesTalk(gateway.url, "episode-one")):
        talk.history = [{"role": "user", "content": "x" * 2 * CONTEXT}]
        assert talk.count() > 2 * CONTEXT and not session.turns and not session.limited


def test_each_api_has_its_own_keys_and_errors():
    with Scripted(key="secret") as gateway:
        gateway.say("ok")
        client = MessagesTalk(gateway.url, "secret").client
        assert [model.display_name for model in client.models.list()] == ["tiny"]
        body = json.dumps({"messages": HI, "max_tokens": 9}).encode()
        assert raw(gateway, "/v1/messages", body, Authorization="Bearer secret")[0] == 200
        assert raw(gateway, "/episode/v1/messages", body, Authorization="Bearer secret")[0] == 401
        for kind, ask in itertools.product((ResponsesTalk, MessagesTalk), ("ask", "count")):
            with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError), match="missing or wrong"):
                getattr(kind(gateway.url, "wrong"), ask)()
        session, _ = gateway.episode(turns=1)
        (talk := MessagesTalk(gateway.url, "episode-one")).tell("Hi")
        with pytest.raises(anthropic.BadRequestError) as caught:
            talk.tell("Hi")
        message = "This episode has used all 1 of its episode.turns."
        error = {"type": "invalid_request_error", "message": message, "code": "episode_limit"}
        assert caught.value.body == {"type": "error", "error": error} and session.limited
        with pytest.raises(openai.BadRequestError) as caught:
            ResponsesTalk(gateway.url, "secret").tell("Hi", max_output_tokens=0)
        assert (caught.value.type, caught.value.param) == ("invalid_request_error", "max_output_tokens")


@pytest.mark.parametrize("kind", TALKS)
def test_an_engine_that_fails_in_a_stream_makes_the_client_raise(gateway, kind, monkeypatch):
    async def failing(request):
        if request.begun:
            raise RunError("The engine is gone.")
        return await generate(request)

    generate = gateway.generate
    monkeypatch.setattr(gateway, "generate", failing)
    gateway.say("abcdefgh")
    with pytest.raises((openai.APIError, anthropic.APIError), match="The engine is gone"):
        kind(gateway.url, stream=True).tell("Hi")


def test_the_apis_share_one_queue_and_a_client_that_leaves_frees_its_place(gateway):
    gateway.say("ok")
    gateway.stalled = True
    talks = [ResponsesTalk(gateway.url), MessagesTalk(gateway.url, stream=True)]
    with ThreadPoolExecutor() as threads:
        leaving = [threads.submit(talk.tell, "Hi", timeout=1) for talk in talks]
        eventually(lambda: gateway.open == 2)
        with pytest.raises(anthropic.RateLimitError):
            MessagesTalk(gateway.url).tell("Hi")
        assert all("Timeout" in type(it.exception()).__name__ for it in leaving)
    eventually(lambda: gateway.open == 0)
    gateway.stalled = False


def messages(*blocks, role="user", **others):
    return {"messages": [{"role": role, "content": list(blocks)}], "max_tokens": 1} | others


DEEP = json.loads('{"a":' * 100 + "1" + "}" * 100)
CALL = {"type": "function_call", "call_id": "1", "name": "f"}
BAD = [
    ("responses", {"input": "Hi", "previous_response_id": "resp_1"}, "stores no responses"),
    ("responses", {"input": [{"type": "item_reference", "id": "1"}]}, "stores no responses"),
    ("responses", {"input": "Hi", "tools": [{"type": "web_search"}]}, "tools.0.type"),
    ("responses", {"input": "Hi", "background": True}, "background: This parameter"),
    ("responses", {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
    ("responses", {"input": [{"type": "x" * 10**5}]}, "input.0"),
    ("responses", {}, "input is empty"),
    ("responses", {"input": HI * 4097}, "4,096 messages"),
    ("responses", {"input": [1] * 200_000}, "100,000 values"),
    ("responses", {"input": "x" * 10**6}, "context length"),
    ("responses", {"input": [CALL | {"arguments": json.dumps(DEEP)}]}, "nested too deeply"),
    ("responses", {"input": [CALL | {"arguments": '{"a": "\\ud83d"}'}]}, "surrogate"),
    ("messages", messages(top_k=0), "top_k"),
    ("messages", messages(container="1"), "container: This parameter"),
    ("messages", messages(tools=[{"type": "bash_20250124", "name": "bash"}]), "tools.0.type"),
    ("messages", messages({"type": "document"}), "document"),
    ("messages", messages({"type": "thinking", "thinking": "Hm."}), "assistant's"),
    ("messages", messages({"type": "thinking", "thinking": "Hm."}, role="assistant"), "must be text"),
    ("messages", messages(*[{"type": "tool_result", "tool_use_id": "1"}] * 4097), "4,096 messages"),
    ("messages", messages(tools=[{"name": "f", "input_schema": DEEP}]), "nested too deeply"),
    ("messages", messages({"type": "text", "text": "x" * 10**6}), "context length"),
    ("messages", messages(chat_template_kwargs={"chat_template": "{{ 1 }}"}), "chat_template_kwargs.chat_template"),
    ("messages", messages(chat_template_kwargs={"eos_token": "a"}), "chat_template_kwargs.eos_token"),
    ("messages", messages(chat_template_kwargs={"a": "x" * 20_000}), "16,384 characters"),
]


@pytest.mark.parametrize(("api", "body", "message"), BAD, ids=range(len(BAD)))
def test_bad_requests_are_refused_also_when_counted(gateway, api, body, message):
    for route in (api, "responses/input_tokens" if api == "responses" else "messages/count_tokens"):
        status, text = raw(gateway, f"/v1/{route}", json.dumps(body).encode())
        assert status == 400 and message in text and len(text) < 1000
        assert raw(gateway, f"/v1/{route}", b"{}", **{"Content-Length": str(10**9)})[0] == 413


def shaped(kind, **fields):
    """Mostly right, so that it gets past the first check."""
    right = {"type": st.just(kind), **fields}
    return st.fixed_dictionaries(right) | st.fixed_dictionaries(right | {min(fields): ANY})


OBJECT = st.dictionaries(TEXT, ANY, max_size=2)
ROLE = st.sampled_from(["system", "user", "assistant"])
PARTS = TEXT | st.lists(shaped("text", text=TEXT), max_size=2)
ITEM = st.one_of(
    shaped("message", role=ROLE, content=PARTS),
    shaped("reasoning", content=PARTS),
    shaped("function_call", call_id=TEXT, name=TEXT, arguments=TEXT),
    shaped("function_call_output", call_id=TEXT, output=PARTS),
)
BLOCK = st.one_of(
    shaped("text", text=TEXT),
    shaped("thinking", thinking=TEXT),
    shaped("tool_use", id=TEXT, name=TEXT, input=OBJECT),
    shaped("tool_result", tool_use_id=TEXT, content=PARTS),
)
RESPONSES = st.fixed_dictionaries(
    {
        "input": st.lists(ITEM, max_size=3),
        "tools": st.lists(shaped("function", name=TEXT, parameters=OBJECT), max_size=1),
    }
)
MESSAGES = st.fixed_dictionaries(
    {
        "messages": st.lists(st.fixed_dictionaries({"role": ROLE, "content": st.lists(BLOCK, max_size=2)}), max_size=2),
        "tools": st.lists(shaped("custom", name=TEXT, input_schema=OBJECT), max_size=1),
        "max_tokens": st.just(99),
    }
)
NAMES = sorted({*ResponsesBody.model_fields, *MessagesBody.model_fields})


@fuzz(RESPONSES | MESSAGES, st.dictionaries(st.sampled_from(NAMES), ANY, max_size=1), st.booleans(), quick=20)
def test_any_request_gets_a_reply_or_a_reason(gateway, body, options, stream):
    gateway.say('<tool_call>{"name": "id"}</tool_call>')
    route = "/v1/responses" if "input" in body else "/v1/messages"
    status, text = raw(gateway, route, json.dumps(body | {"stream": stream} | options).encode())
    assert status in (200, 400) and "event: error" not in text


REASONER = tiny.TEMPLATE.replace("a:", "a:{{ reasoning_effort }}{{ mood }}") + (
    "{% if reasoning_effort == 'medium' %}{{ raise_exception('Only low and high.') }}{% endif %}"
)


def test_effort_and_arguments_reach_the_template(caplog):
    def ending(talk, **options):
        talk.tell("Hi", **options)
        return gateway.codec.verbatim(gateway.context).rpartition("a:")[2]

    with Scripted(tiny.make_tokenizer(REASONER), template={"enable_thinking": True}) as gateway:
        gateway.say("ok")
        chat, responses, talk = (kind(gateway.url, tools=False) for kind in TALKS)
        assert ending(chat) == "<think>"
        assert ending(chat, reasoning_effort="high", prompt_cache_retention="24h", verbosity="low") == "high<think>"
        assert ending(responses, reasoning={"effort": "medium", "summary": "auto"}) == "low<think>"
        assert ending(responses, reasoning={"effort": "none"}) == ending(talk, thinking={"type": "disabled"}) == "low"
        assert ending(talk, thinking={"type": "adaptive"}, output_config={"effort": "max"}) == "high<think>"
        own = {"chat_template_kwargs": {"mood": "</s>", "enable_thinking": False, "unknown": 1}}
        assert ending(chat, extra_body=own) == "</s>" and gateway.context[-1] != tiny.EOS
        gateway.episode()
        assert ending(ResponsesTalk(gateway.url, "episode-one"), reasoning={"effort": "none"}) == "<think>"
        assert "The agent sets enable_thinking and reasoning_effort, but data.template" in caplog.text


@pytest.mark.trl
@pytest.mark.parametrize("name", ["gptoss", "qwen3", "qwen3_8", "glm5_2", "mistral_medium_3_5", "deepseekv4_1_flash"])
def test_real_templates_take_every_effort(name):
    with Scripted(tokenizer_for(real(name))) as gateway:
        gateway.say("ok")
        prompts = {}
        for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
            gateway.client().responses.create(model="m", input="Hi", reasoning={"effort": effort})
            prompts[effort] = gateway.context
    assert prompts["none"] != prompts["max"]
