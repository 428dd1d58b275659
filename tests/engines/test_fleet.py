"""Servers that join and leave. Each answers as SGLang would, with tokens that say who it is and what it loaded."""

import asyncio
import contextlib
from pathlib import Path

import pytest
from aiohttp import web

import treadle
from treadle.config import load_config
from treadle.engines.servers import fleet
from treadle.launch.inputs import Lengths
from treadle.launch.specs import engine_spec
from treadle.records import Request, Turn


class Fake:
    def __init__(self, number):
        self.number, self.weights, self.port, self.logprob = number, 0, 0, -1.0
        self.busy, self.finish = 0, asyncio.Event()
        self.finish.set()
        self._aborted = set()

    async def start(self):
        (app := web.Application()).router.add_route("*", "/{route:.*}", self._answer)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.weights, self.port = 0, self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"

    async def stop(self):
        await self._runner.cleanup()

    async def _answer(self, request):
        body = await request.json() if request.can_read_body else {}
        if request.path == "/update_weights_from_disk":
            self.weights = int(Path(body["model_path"]).name)
        elif request.path == "/abort_request":
            self._aborted.add(body["rid"])
        elif request.path == "/generate":
            return web.json_response(await self._generate(body))
        return web.json_response({"loads": []})

    async def _generate(self, body):
        ids = []
        if "rid" in body:
            self.busy += 1
            while not (self.finish.is_set() or body["rid"] in self._aborted):
                await asyncio.sleep(0.005)
            self.busy -= 1
            ids = [self.number, self.weights] if self.finish.is_set() else []
        facts = {"prompt_tokens": len(body["input_ids"]), "finish_reason": {"type": "length" if ids else "abort"}}
        facts |= {"output_token_logprobs": [[-1.0]] * len(ids), "input_token_logprobs": [[self.logprob]] * 2}
        return {"output_ids": ids, "meta_info": facts}


class Rig:
    def __init__(self, config, file, drain):
        self.file, self.servers = file, [Fake(1), Fake(2)]
        options = ["rollout.engine=sglang", f"rollout.urls=file:{file}", f"rollout.drain={drain}"]
        spec = engine_spec(load_config(config, options), "rollout", Lengths(100, 100), True)
        self.replica = fleet.FleetReplica(spec, spec.section.fleet)

    def list(self, *servers):
        self.file.write_text("# Ours.\n" + "".join(f"{server.url}/v1  # {server.number}\n" for server in servers))

    async def sync(self, version):
        await self.replica.pause()
        await self.replica.reload(Path(str(version)), version)
        self.replica.expect(Turn((5,), (6,), (-1.0,), (), "stop"))
        await self.replica.resume(version)

    async def states(self, *wanted):
        await until(lambda: tuple(it["state"] for it in self.replica.engine.services()) == wanted)

    def sample(self, name="a"):
        return asyncio.create_task(self.replica.engine.generate(Request(name, (5,), 1, 2)))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.fixture
def play(config, tmp_path, monkeypatch):
    monkeypatch.setattr(fleet, "POLL_SECONDS", 0.01)

    async def run(scene, drain):
        rig = Rig(config, tmp_path / "servers.txt", drain)
        async with contextlib.AsyncExitStack() as stack, asyncio.timeout(30):
            for server in rig.servers:
                await server.start()
                stack.push_async_callback(server.stop)
            rig.list(rig.servers[0])
            await rig.sync(3)
            await scene(rig, *rig.servers)

    return lambda scene, drain=0: asyncio.run(run(scene, drain))


def test_a_server_that_joins_gets_the_present_weights_before_any_request(play):
    async def scene(rig, one, two):
        rig.list(one, two)
        await rig.states("up", "up")
        assert [turn.ids for turn in await asyncio.gather(rig.sample("a"), rig.sample("b"))] == [(1, 3), (2, 3)]
        await rig.sync(4)
        assert (one.weights, two.weights) == (4, 4) and (await rig.sample()).versions == (4, 4)

    play(scene)


@pytest.mark.parametrize(("drain", "answers"), [(20, 1), (0.05, 2)])
def test_one_that_leaves_has_until_the_deadline_and_then_another_answers(play, drain, answers):
    async def scene(rig, one, two):
        one.finish.clear()
        sample = rig.sample()
        await until(lambda: one.busy)
        rig.list(two)
        if answers == 1:
            await rig.states("draining", "up")
            one.finish.set()
        assert (await sample).ids == (answers, 3)
        await rig.states("up")

    play(scene, drain)


@pytest.mark.parametrize(("drain", "version"), [(20, 3), (0.05, 4)])
def test_a_sync_waits_for_open_requests_until_the_deadline(play, drain, version):
    async def scene(rig, one, _):
        one.finish.clear()
        sample = rig.sample()
        await until(lambda: one.busy)
        sync = asyncio.create_task(rig.sync(4))
        await (rig.states("draining") if version == 3 else sync)
        one.finish.set()
        turn, _ = await asyncio.gather(sample, sync)
        assert turn.ids == (1, version) and turn.versions == (version, version)

    play(scene, drain)


def test_requests_wait_for_a_lost_server_which_is_given_the_weights_again(play, caplog):
    async def scene(rig, one, _):
        one.finish.clear()
        sample, given_up = rig.sample(), rig.sample("b")
        await until(lambda: one.busy == 2)
        await one.stop()
        await rig.states("down")
        await rig.replica.engine.abort("b")
        assert (await given_up).finish_reason == "abort"
        await rig.sync(4)
        one.finish.set()
        await one.start()
        assert (await sample).ids == (1, 4)

    play(scene)
    assert all(text in caplog.text for text in ("is left out until it works", "No server of", "has joined"))


def test_one_that_computes_something_else_never_serves_and_a_bad_list_changes_nothing(play, caplog):
    async def scene(rig, one, two):
        two.logprob = -5.0
        rig.list(one, two)
        await rig.states("up", "down")
        rig.file.write_text("host:80")
        await until(lambda: "servers.txt:1: this line should be like http://" in caplog.text)
        assert {turn.ids for turn in await asyncio.gather(rig.sample("a"), rig.sample("b"))} == {(1, 3)}
        one.logprob = -5.0
        with pytest.raises(treadle.RunError, match="did not load every weight"):
            await rig.sync(4)

    play(scene)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["rollout.urls=file:none.txt"], "none.txt: there is no such file"),
        (["rollout.urls=[file:a.txt, 'http://127.0.0.1:1']"], "and then nothing else"),
        (["teacher={model: m, engine: vllm, urls: 'file:a.txt'}"], "only for `rollout`"),
        (["rollout.drain=1000"], "at most a quarter of ray.timeout"),
    ],
)
def test_what_cannot_work_is_refused(config, options, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(config, ["rollout.engine=sglang", *options])
