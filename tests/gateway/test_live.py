"""The gateway in front of real engines: alone, and while they train, sync and die."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import yaml
from typer.testing import CliRunner

import treadle
from tests import tiny
from tests.engines import real
from tests.launch.test_resume import after_steps
from tests.launch.test_train import again, rows
from tests.processes import eventually
from treadle.cli import app

HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
TREADLE = [sys.executable, "-m", "treadle"]


def status(folder):
    result = CliRunner().invoke(app, ["status", str(folder), "--json"])
    return json.loads(result.output) if result.exit_code == 0 else {"services": []}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", ["builtin", *real.SERVERS])
def test_serving_a_run(config, tmp_path, engine):
    trained = again(config, "run", f"model={tiny.save_model(tmp_path / 'model', 'llama', **real.WIDE_HEADS)}")
    command = [*TREADLE, "serve", trained.output_dir, "--port", "0", *real.launching(engine)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            client = openai.OpenAI(base_url=server.stdout.readline().strip(), api_key="none")
            seeded = {**HELLO, "seed": 1, "max_tokens": 30, "logprobs": True, "top_logprobs": 2}
            first, second = client.chat.completions.create(**seeded, n=2).choices
            pieces = [chunk.choices[0].delta.content for chunk in client.chat.completions.create(**seeded, stream=True)]
            greedy = client.completions.create(model="m", prompt=[5, 6, 7], temperature=0, max_tokens=1, logprobs=1)
        finally:
            server.terminate()
    assert "".join(pieces) == first.message.content != second.message.content and server.returncode == 0
    assert len(first.logprobs.content[0].top_logprobs) == 2
    best = tiny.stock_distributions(tiny.stock(trained.model_dir), [5, 6, 7], [0]).max().item()
    assert greedy.choices[0].logprobs.token_logprobs == pytest.approx([best], abs=1e-4)


@pytest.mark.slow
def test_status_never_says_up_after_a_crash(config, tmp_path):
    (tmp_path / "c.yaml").write_text(
        yaml.safe_dump(config | {"rewards": ["repetition"], "steps": 10**6, "gateway": {"port": 0}})
    )
    with subprocess.Popen([*TREADLE, "train", tmp_path / "c.yaml"]) as run:
        try:
            live = eventually(
                lambda: (now := status(tmp_path / "run"))["services"] and now["services"][0]["state"] == "up" and now,
                120,
            )
            assert openai.OpenAI(base_url=live["gateway"], api_key="none").chat.completions.create(**HELLO).choices
        finally:
            run.kill()
    after = status(tmp_path / "run")
    assert live["state"] == "running" and live["services"][0]["model"] == config["model"]
    assert (after["state"], after["gateway"], after["services"][0]["state"]) == ("stopped", None, "down")


@pytest.mark.slow
@pytest.mark.parametrize("layout", [["rollout.staleness=1"], ["train.devices=2", "rollout.sleep_level=2"]])
def test_two_hundred_clients_of_three_apis_lose_nothing_across_twenty_updates_and_a_killed_replica(
    cluster, config, layout, monkeypatch
):
    async def clients(url, training):
        async def chat(stream):
            reply = await of_openai.chat.completions.create(**HELLO, max_tokens=6, stream=stream)
            return ([chunk async for chunk in reply][-1] if stream else reply).choices[0].finish_reason

        async def responses(stream):
            reply = await of_openai.responses.create(model="any", input="Hi", max_output_tokens=6, stream=stream)
            return ([event async for event in reply][-1].response if stream else reply).usage.output_tokens

        async def messages(stream):
            reply = await of_anthropic.messages.create(**HELLO, max_tokens=6, stream=stream)
            return ([event async for event in reply][-2].delta if stream else reply).stop_reason

        async def ask(number):
            answers = 0
            while not training():
                assert await (chat, responses, messages)[number % 3](stream=number % 2 == 1)
                answers += 1
                await asyncio.sleep(0.5)
            return answers

        async with (
            openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as of_openai,
            anthropic.AsyncAnthropic(base_url=url.removesuffix("/v1"), api_key="none", max_retries=0) as of_anthropic,
        ):
            return await asyncio.gather(*map(ask, range(200)))

    def disturb(step):
        steps.append(step)
        if step == 8:
            os.kill(pids[1], signal.SIGKILL)
        if step == 21:
            roles.background.wait(asked)

    steps = []
    after_steps(monkeypatch, disturb)
    options = ["steps=22", "rollout.devices=2", "gateway.port=0", "ray.device=cpu", *layout]
    with ThreadPoolExecutor() as threads, treadle.Run(config, options) as run:
        roles = run._training.roles
        pids = roles.groups["rollout"].run(lambda _: os.getpid())
        asked = threads.submit(asyncio.run, clients(run.base_url, lambda: 21 in steps))
        result = run.train()
    assert min(asked.result()) > 1 and [event["event"] for event in rows(result, "events")] == ["restart"]


@pytest.mark.slow
def test_running_ahead_is_bounded_and_a_resume_trains_each_prompt_once(cluster, resumable, monkeypatch):
    options = ["rollout.staleness=2", "ray.device=cpu", "steps=8", "checkpoint.every=3", "sampling.max_tokens=30"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_steps(patch, lambda step: 1 / (step - 4))
        treadle.train(resumable, options)
    result = treadle.train(resumable, options)
    samples = rows(result, "samples")
    assert [sample["group"] for sample in samples[::4]] == list(range(16))
    lags = {sample["step"] - 1 - version for sample in samples for version in sample["versions"]}
    assert lags == {0, 1, 2} and result.metrics[0]["logprob_gap"] < 1e-4
    assert all(line["logprob_gap"] is None or line["logprob_gap"] < 1e-4 for line in result.metrics)
