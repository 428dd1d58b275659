"""Whole runs in which a user's code plays the episodes."""

import asyncio
import json
import os
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openai
import pytest

import treadle
from tests import tiny
from tests.gateway.scripted import Scripted
from tests.launch.test_train import again, rows
from tests.processes import descendants
from treadle.config.rollout import EpisodeConfig
from treadle.gateway.completions import ChoiceProgress, Completions
from treadle.rollout.agents import AgentPool

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def config(base_config):
    return base_config | {"rewards": [], "steps": 1}


def ascii_share(text):
    return sum(map(str.isascii, text)) / max(len(text), 1)


@pytest.mark.slow
def test_an_agent_of_a_public_library_learns(config):
    async def run(row, client):
        from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

        @function_tool
        def add(a: int, b: int) -> int:
            """Adds."""
            return a + b

        set_tracing_disabled(True)
        agent = Agent(name="sums", instructions="Add.", tools=[add], model=OpenAIChatCompletionsModel("any", client))
        text = (await Runner.run(agent, row["question"])).final_output
        return {"reward": sum(map(str.isascii, text)) / max(len(text), 1), "letters": len(text)}

    metrics = again(config | {"agent": run}, "run", "steps=16", "optimizer.lr=1e-2", "episode.workers=1").metrics
    assert metrics[0]["reward"] < 0.7 and metrics[-1]["reward"] > 0.85 and metrics[0]["rewards/letters"] > 0
    assert all(line["logprob_gap"] < 1e-4 for line in metrics)


def test_an_agent_behind_a_url(config):
    class Agent(BaseHTTPRequestHandler):
        def do_POST(self):
            job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with openai.OpenAI(base_url=job["base_url"], api_key=job["api_key"]) as client:
                client.completions.create(model="m", prompt=job["row"]["question"], n=2)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"reward": job["row"]["answer"]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Agent) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        result = again(
            config | {"agent": f"http://127.0.0.1:{server.server_port}/play"}, "run", "episode.concurrency=3"
        )
        server.shutdown()
    assert all(len(it["turns"]) == 2 and it["reward"] == float(it["answer"]) for it in rows(result, "samples"))


@pytest.mark.slow
def test_an_environment_ends_at_its_limit_and_adds_up_with_the_rewards(config):
    class Endless:
        def reset(self, row):
            return f"Start from {row['start']}."

        async def step(self, reply):
            return "More.", 0.5, False

    data = tiny.write_rows(Path(config["data"]["train"]), [{"start": 1}])
    config |= {
        "environment": Endless,
        "rewards": [lambda: 10],
        "episode": {"turns": 3},
        "data": {"train": data, "eval": data},
    }
    (line,) = again(config, "run").metrics
    assert (line["reward"], line["turns"]) == (11.5, 3) and treadle.evaluate(config)[0]["reward"] == 11.5


def test_the_tool_loop_hands_back_results_errors_and_malformed_calls():
    def add(a: int, b: int = 2) -> int:
        """Adds."""
        return a + b // (a - 7)

    calls = [
        '{"name": "add", "arguments": {"a": "8"}}',
        '{"name": "add", "arguments": {"a": 7}}',
        '{"name": "add"}',
        '{"name": "mul"}',
        "{oops",
    ]
    script = iter([*(f"<tool_call>{it}</tool_call>" for it in calls), "10"])
    with Scripted() as gateway, closing(AgentPool("tools", [add], EpisodeConfig())) as pool, pool.worker() as worker:
        session, _ = gateway.episode()
        generate = gateway.generate
        gateway.generate = lambda request: gateway.say(next(script)) or generate(request)
        worker.wait(worker.call({}, HI, gateway.url, "episode-one"), 60)
    seen = gateway.codec.verbatim(session.turns[5].context)
    for text in (
        '"description": "Adds."',
        "<tool_response>\n10\n",
        "ZeroDivisionError",
        "Missing required argument [type=missing_argument, input_value={}, input_type=dict]\n</tool_response>",
        "no such tool",
        "could not be read",
    ):
        assert text in seen


def test_a_run_with_tools_is_graded_by_its_rewards(base_config):
    def add(a: int, b: int) -> int:
        return a + b

    (line,) = again(base_config | {"tools": [add]}, "run", "steps=1").metrics
    assert line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4


def say(monkeypatch, *script):
    """In every episode the model's turns are these, and then the last one again."""

    async def generate(self, choice_index, choice, request, report, stream):
        said = script[min(self.codec.verbatim(request.context).count("</s>a:") - 1, len(script) - 1)]
        turn = tiny.turn(request.context, (*self.codec.continuation(said), tiny.EOS))
        return ChoiceProgress(choice_index, turn, choice.reader.whole(said), done=True)

    monkeypatch.setattr(Completions, "_sample", generate)


def look(city: str) -> str:
    raise ConnectionError("The service is down.")


CALL = '<tool_call>{"name": "look", "arguments": {"city": "Oslo"}}</tool_call>'


def test_a_tool_that_raises_is_shown_and_counted(config, monkeypatch, capsys):
    say(monkeypatch, CALL, CALL.replace("city", "town"), "<tool_call>{", CALL, "Oslo")
    config |= {"tools": [look], "rewards": [{"name": "regex", "args": {"pattern": "Oslo"}}]}
    (line,) = again(config, "run", "episode.workers=1").metrics
    counts = [line[key] for key in ("reward", "tool_calls", "tool_errors", "malformed_calls", "episode_limit")]
    assert counts == [1, 3, 2, 2, 0]
    shown = capsys.readouterr().err
    assert shown.count("raise ConnectionError") == 1 and "Missing required" not in shown
    assert '"name": "look"' in shown.partition("as the model reads it")[2].partition("gold answer")[0]


@pytest.mark.slow
def test_an_unanswered_tool_call_is_no_reply(config, monkeypatch):
    say(monkeypatch, f"Oslo, I think. {CALL}")
    config |= {"tools": [look], "rewards": [{"name": "regex", "args": {"pattern": "Oslo"}}]}
    result = again(config, "run", "episode={turns: 1, workers: 1}")
    assert (result.metrics[0]["reward"], result.metrics[0]["episode_limit"]) == (0, 1)
    assert all(sample["reply"] == "" and CALL in sample["completion"] for sample in rows(result, "samples"))


def test_an_environments_own_prompt_is_shown_and_its_reward_can_be_a_dict(config, capsys):
    class Game:
        def reset(self, row):
            return "Guess my number."

        def step(self, reply):
            return "No.", {"reward": 0.5, "guesses": 1}, False

    tiny.write_rows(Path(config["data"]["train"]), [{"question": "?", "chat_template_kwargs": {"enable_thinking": 1}}])
    (line,) = again(config | {"environment": Game}, "run", "episode={turns: 2, workers: 1}").metrics
    assert (line["reward"], line["rewards/guesses"], line["episode_limit"]) == (1, 2, 1)
    assert "as the model reads it:\nu:Guess my number.</s>a:<think>\n" in capsys.readouterr().err


@pytest.mark.slow
def test_crashes_and_hangs_cost_their_own_episodes_only(config):
    async def run(row, client):
        await client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
        await asyncio.sleep(1000 if row["fault"] == "sleeps" else 0.2)
        faults = {
            "raises": lambda: 1 / 0,
            "exits": sys.exit,
            "dies": lambda: os._exit(3),
            "blocks": lambda: time.sleep(1000),
        }
        return faults.get(row["fault"], lambda: 1)()

    expected = {
        "raises": "ZeroDivisionError",
        "exits": "SystemExit",
        "dies": "exit status 3",
        "blocks": "episode.seconds",
        "sleeps": "episode.seconds",
        "none": "",
    }
    tiny.write_rows(Path(config["data"]["train"]), [{"fault": fault, "answer": fault} for fault in expected])
    before, options = (
        descendants(),
        ["batch={prompts: 6, samples: 2}", "episode={seconds: 4, on_failure: -1, workers: 1}"],
    )
    result = again(config | {"agent": run}, "run", *options)
    for sample in rows(result, "samples"):
        assert expected[sample["answer"]] in sample.get("failures", {}).get("agent", "") and len(sample["turns"]) == 1
        assert sample["reward"] == (1 if sample["answer"] == "none" else -1)
    assert result.metrics[0]["failures/agent"] == pytest.approx(5 / 6) and descendants() <= before


def test_an_agent_that_always_fails_stops_the_run_with_its_traceback(config):
    with pytest.raises(treadle.RunError, match=r"(?s)Every episode fails.*KeyError: 'absent'"):
        again(config | {"agent": lambda row, client: row["absent"]}, "run")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent": "nowhere.py:run"}, "agent: there is no file"),
        ({"agent": lambda row: 1}, r"like `async def run\(row, client\)`"),
        ({"environment": dict}, "`reset` and `step`"),
        ({"agent": "a:b", "tools": "c:d"}, "played in one way"),
        ({"tools": "c:d"}, "rewards is missing"),
        ({"rewards": "f1", "episode": {"turns": 2}}, "no effect without an `agent`"),
        ({"agent": "a:b", "gateway": {"host": "0.0.0.0"}}, "Put a key in TREADLE_API_KEY"),
        ({"agent": "a:b", "rollout": {"staleness": 1}, "colocate": [["train", "rollout"]]}, "they are colocated"),
    ],
)
def test_what_cannot_work_is_refused(config, changes, message):
    with pytest.raises(treadle.InputError, match=message):
        again(config | changes, "run")
