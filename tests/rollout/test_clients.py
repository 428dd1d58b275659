"""Real clients at their defaults find the gateway, and train through it."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from tests import tiny
from tests.gateway.scripted import Scripted
from tests.launch.test_train import again, rows
from treadle.rollout.clients import episode_client

FOLLOW_UP = {"role": "user", "content": "Sure?"}


def local(client):
    assert client.base_url.host == "127.0.0.1"
    return client


async def with_chat(question, given):
    import openai

    messages, client = [{"role": "user", "content": question}], local(openai.AsyncOpenAI())
    for _ in range(2):
        reply = (await client.chat.completions.create(model="gpt", messages=messages)).choices[0].message
        messages += [reply, FOLLOW_UP]
    return reply.content


async def with_responses(question, given):
    items = [{"role": "user", "content": question}]
    items += [*(await given.responses.create(model="gpt", input=items)).output, FOLLOW_UP]
    events = [event async for event in await given.responses.create(model="gpt", input=items, stream=True)]
    return events[-1].response.output_text


async def with_anthropic(question, given):
    import anthropic

    client = local(anthropic.AsyncAnthropic())
    options = {"model": "claude", "max_tokens": 1024, "messages": [{"role": "user", "content": question}]}
    first = await client.messages.create(**options)
    options["messages"] += [{"role": "assistant", "content": first.content}, FOLLOW_UP]
    async with client.messages.stream(**options) as stream:
        return await stream.get_final_text()


async def with_the_sdk(question, given):
    import openai
    from agents import Agent, Runner, trace

    local(openai.AsyncOpenAI())
    assert trace("any").export() is None
    agent = Agent(name="sums")
    first = await Runner.run(agent, question)
    second = Runner.run_streamed(agent, [*first.to_input_list(), FOLLOW_UP])
    async for _ in second.stream_events():
        pass
    return second.final_output


async def with_the_sdks_default_client(question, given):
    from agents import set_default_openai_client

    set_default_openai_client(given)
    await asyncio.sleep(0.05)  # By now it is another episode's.
    return await with_the_sdk(question, given)


async def agent(row, client):
    text = await globals()[row["way"]](row["question"], client)
    return sum(map(ord, text))


@pytest.mark.slow
@pytest.mark.parametrize(
    "ways",
    [
        ["with_chat", "with_responses", "with_anthropic", "with_the_sdk"],
        ["with_the_sdks_default_client"] * 3,
    ],
    ids=["each", "default_client"],
)
def test_episodes_that_share_a_process_train_on_their_own_tokens(base_config, ways):
    tiny.write_rows(
        Path(base_config["data"]["train"]),
        [{"question": f"Why {n}?", "way": way, "answer": n} for n, way in enumerate(ways)],
    )
    options = ["steps=2", f"batch.prompts={len(ways)}", "episode={workers: 1, on_failure: stop}"]
    result = again(base_config | {"agent": agent, "rewards": []}, "run", *options)
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in result.metrics)
    for sample in rows(result, "samples"):
        assert len(sample["turns"]) == 2 and sample["reward"] == sum(map(ord, sample["completion"]))
        assert f"Why {sample['answer']}?" in tiny.make_tokenizer().decode(sample["prompt_ids"])


class Paint(BaseModel):
    hue: Literal["red", "blue", "green"]
    wet: bool


async def constrained(row, client):
    import anthropic
    from agents import Agent, Runner

    asked = {"model": "any", "messages": [{"role": "user", "content": "Paint?"}]}
    if row["way"] == "chat":
        paint = (await client.chat.completions.parse(**asked, response_format=Paint)).choices[0].message.parsed
    elif row["way"] == "responses":
        async with client.responses.stream(model="any", input="Paint?", text_format=Paint) as stream:
            paint = (await stream.get_final_response()).output_parsed
    elif row["way"] == "anthropic":
        reply = await local(anthropic.AsyncAnthropic()).messages.parse(**asked, max_tokens=60, output_format=Paint)
        paint = reply.parsed_output
    elif row["way"] == "sdk":
        paint = (await Runner.run(Agent(name="painter", output_type=Paint), "Paint?")).final_output
    else:
        tool = {
            "name": "paint",
            "strict": True,
            "parameters": Paint.model_json_schema() | {"additionalProperties": False},
        }
        tools = {"tools": [{"type": "function", "function": tool}], "tool_choice": "required", "logprobs": True}
        tokens = (await client.chat.completions.create(**asked, **tools)).choices[0].logprobs.content
        paint = Paint(
            **json.JSONDecoder().raw_decode("".join(it.token for it in tokens).partition('"arguments":')[2].lstrip())[0]
        )
    return len(paint.hue) + paint.wet


@pytest.mark.slow
def test_constrained_output_trains_with_no_gap(base_config):
    ways = ["chat", "responses", "anthropic", "sdk", "tool"]
    tiny.write_rows(Path(base_config["data"]["train"]), [{"question": way, "way": way} for way in ways])
    options = ["steps=2", "batch.prompts=5", "sampling.max_tokens=70", "episode={workers: 1, on_failure: stop}"]
    result = again(base_config | {"agent": constrained, "rewards": []}, "run", *options, "algorithm.kl=0.1")
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in result.metrics)
    assert result.metrics[0]["kl"] == pytest.approx(0, abs=1e-6)  # The reference is held to the same ids.


@pytest.mark.slow
def test_a_plain_function_has_the_variables_too(base_config):
    def run(row, client):
        return os.environ["ANTHROPIC_API_KEY"] == client.api_key and len(client.responses.create(input="Hi").output)

    assert (
        again(base_config | {"agent": run, "rewards": []}, "run", "steps=1", "episode.workers=1").metrics[0]["reward"]
        == 1
    )


def test_the_users_own_variables_stay_and_a_child_can_be_given_ours(monkeypatch):
    async def episode():
        async with episode_client("http://127.0.0.1:1/v1", "episode-one"):
            command = [sys.executable, "-Sc", "import os; print(os.environ['ANTHROPIC_API_KEY'])"]
            return (
                os.getenv("OPENAI_API_KEY"),
                os.getenv("OPENAI_BASE_URL"),
                subprocess.check_output(command, env=os.environ),
            )

    monkeypatch.setattr(os.environ, "__class__", type(os.environ))
    monkeypatch.setenv("OPENAI_API_KEY", "the judge's")
    assert asyncio.run(episode()) == ("the judge's", None, b"episode-one\n") and "ANTHROPIC_API_KEY" not in os.environ


@pytest.mark.slow
def test_the_sdk_runs_tools_and_each_call_extends_the_last(monkeypatch):
    from agents import Agent, RunConfig, Runner, function_tool

    @function_tool
    def add(a: int, b: int) -> int:
        """Adds."""
        return a + b

    async def episode():
        async with episode_client(gateway.url, "episode-one"):
            assert os.environ["OPENAI_BASE_URL"].startswith("http://127.0.0.1:")
            return await Runner.run(
                Agent(name="sums", tools=[add]), "Sum?", run_config=RunConfig(tracing_disabled=True)
            )

    monkeypatch.setattr(os.environ, "__class__", type(os.environ))
    script = iter(['<think>Hm.</think><tool_call>{"name":"add" , "arguments":{"a":1,"b":2}}</tool_call>', "Three."])
    with Scripted() as gateway:
        (session, _), generate = gateway.episode(), gateway.generate
        gateway.generate = lambda request: gateway.say(next(script)) or generate(request)
        assert asyncio.run(episode()).final_output == "Three."
    first, second = session.turns.values()
    assert second.context[: len(first.context + first.ids)] == first.context + first.ids
    assert "<tool_response>\n3\n" in gateway.codec.verbatim(second.context)
