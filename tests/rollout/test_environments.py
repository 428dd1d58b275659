"""Environments with tools, state, arguments and metrics, and the rewards that each turn is given."""

import json
from contextlib import closing

import pytest
import yaml

import treadle
from tests.gateway.scripted import Scripted
from tests.launch.test_train import again
from treadle.config import load_config
from treadle.config.rollout import CodeConfig, EpisodeConfig
from treadle.config.serialize import as_yaml, changes
from treadle.rollout.agents import AgentPool

SYSTEM = [{"role": "system", "content": "Rules."}]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def scripted(entry_point, code, *scripts, row={}, messages=SYSTEM, **limits):  # noqa: B006
    """An episode for each script, in one worker. Gives what it said of each, and what the model read in each turn."""
    results = []
    pool = AgentPool(entry_point, code, EpisodeConfig(**limits))
    with Scripted() as gateway, closing(pool), pool.worker() as worker:
        generate = gateway.generate
        for script in scripts:
            session, _ = gateway.episode(turns=len(script))
            lines = iter(script)
            gateway.generate = lambda request, lines=lines: gateway.say(next(lines)) or generate(request)
            played = worker.wait(worker.call(row, messages, gateway.url, "episode-one"), 120)
            results.append((played, [gateway.codec.verbatim(turn.context) for turn in session.turns.values()]))
    return results


def test_tools_keep_an_episodes_state_and_can_reward_and_end_it():
    class Shop:
        def __init__(self, purse):
            self.purse = purse

        def reset(self, row):
            return "Shop."

        def tools(self):
            return [self.buy, self.leave]

        def buy(self, price: int):
            """Buys."""
            self.purse -= price
            return f"{self.purse} left"

        async def leave(self):
            return "Bye.", {"reward": self.purse, "left": 1}, True

        def step(self, reply):
            return "Use a tool.", -1, False

        def metrics(self):
            return {"purse": self.purse, "name": "no number"}

    long = [call("buy", price=3), "Hm.", call("buy", cost=1), call("buy", price=2) + call("leave"), "Never said."]
    shop = CodeConfig(name=Shop, args={"purse": 10})
    (first, read), (second, _) = scripted("environment", shop, long, [call("leave")])
    assert (first.turn_rewards, first.scores, first.wrong_calls) == ([0, -1, 0, 5], {"agent": 4, "left": 1}, 1)
    assert '"description": "Buys."' in read[0] and "self" not in read[0] and "7 left" in read[1]
    assert (first.metrics, second.metrics, second.turn_rewards) == ({"purse": 5}, {"purse": 10}, [10])


def test_without_history_the_model_reads_one_observation():
    class Echo:
        def reset(self, row):
            return "Go."

        def step(self, reply):
            return reply.upper(), 0, False

    ((_, read),) = scripted("environment", Echo, ["a", "b", "c"], history=False)
    assert read == [f"s:Rules.</s>u:{seen}</s>a:" for seen in ("Go.", "A", "B")]


@pytest.mark.slow
def test_a_tools_fixed_arguments_are_not_the_models():
    def scale(value: int, factor: int):
        return value * factor

    tools = [CodeConfig(name=scale, args={"factor": 7})]
    ((_, read),) = scripted("tools", tools, [call("scale", value=6, factor=1), "Done."])
    assert "factor" not in read[0] and "\n42\n" in read[1]


@pytest.mark.slow
def test_turn_rewards_that_miss_a_turn_fail_the_episode(base_config):
    async def run(row, client):
        await client.completions.create(model="m", prompt="a")
        return {"turn_rewards": [1, 2]}

    with pytest.raises(treadle.RunError, match="gave 2 turn_rewards, but the model had 1"):
        again(base_config | {"agent": run, "steps": 1, "episode": {"workers": 1}}, "run")


@pytest.mark.parametrize(("key", "value"), [("environment", "a:B"), ("tools.0", "[a:b, c:d]")])
def test_args_are_stored_and_compared_at_a_resume(base_config, key, value):
    bare = load_config(base_config, [f"{key.partition('.')[0]}={value}"])
    config = load_config(bare, [f"{key}.args.size=3"])
    stored = load_config(yaml.safe_load(as_yaml(config)))
    assert (stored.environment, stored.tools) == (config.environment, config.tools)
    assert changes(stored, load_config(config, [f"{key}.args.size=4"])) and not changes(stored, config)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm.credit=turn"], "needs an `agent`, `tools` or an `environment`"),
        (["environment=a:B", "algorithm.gamma=0.9"], "unless algorithm.credit is turn"),
        (["tools=a:b", "episode.history=false"], "no effect without an `environment`"),
        (["environment={name: a:B, arg: {}}"], "Did you mean `args`"),
    ],
)
def test_keys_without_effect_are_refused(base_config, overrides, message):
    with pytest.raises(treadle.InputError, match=message):
        load_config(base_config, overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["environment=gymnasum"], "Did you mean `gymnasium`"),
        (["environment=examples/interview/interview.py:Interview", "environment.args.size=3"], "It takes none"),
    ],
)
def test_what_cannot_be_made_is_refused(base_config, overrides, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(base_config, overrides)
