"""What every engine must do, as a replica that has been synced from a trainer in this process."""

import asyncio
import itertools
from dataclasses import replace

import pytest
import torch
from transformers import GenerationConfig

from tests import tiny
from tests.engines import real
from tests.engines.test_builtin import mixed_requests
from tests.weight_sync import direct
from treadle import InputError, RunError
from treadle.config import load_config
from treadle.engines.replica import BuiltinReplica
from treadle.engines.servers.replica import ServerReplica
from treadle.launch.inputs import Lengths
from treadle.launch.specs import engine_spec, trainer_spec
from treadle.model.loading import find_model
from treadle.records import Request
from treadle.trainer.torch.rank import TrainerRank
from treadle.weight_sync.channels import TransferSettings
from treadle.weight_sync.driver import make_probe

TEMPERATURE = 0.7
SHORT = Request("short", (5, 6, 7), 3, 40, TEMPERATURE)
LONG = Request("long", tuple(range(10, 50)), 1, 900, TEMPERATURE)
ENDS = list(range(100, 200))
# By themselves, the servers take only the ends from a model on the routes that we use. These make them take the rest.
DEFERRING = {
    "sglang": [f"rollout.args.preferred_sampling_params={real.SAMPLING_DEFAULTS}"],
    "vllm": ["rollout.args.generation_config=auto"],
    "builtin": [],
}


class Rig:
    probed = LONG.context

    def __init__(self, folder, *overrides):
        self.loop, self.versions = asyncio.new_event_loop(), itertools.count(1)
        model, self.stock = self.make_model(folder / "model")
        defaults = GenerationConfig(do_sample=True, max_new_tokens=2, eos_token_id=ENDS, **real.SAMPLING_DEFAULTS)
        defaults.save_pretrained(model)
        config = {"model": model, "output_dir": str(folder), "data": {"train": "unread"}, "rewards": "f1"}
        config = load_config(config, [f"sampling.temperature={TEMPERATURE}", "precision=fp32", *overrides])
        self.source = find_model(model)
        self.trainer = TrainerRank(trainer_spec(config, 1))
        self.replica = (ServerReplica if config.servers else BuiltinReplica)(
            engine_spec(config, "rollout", Lengths(1000, 1000), True)
        )
        self.engine, self.server = self.replica.engine, getattr(self.replica, "server", None)
        route = TransferSettings("disk", 30_000, folder / "sync", 60, whole=bool(self.server))
        self.route = route
        direct.connect(self.trainer, self.replica, route)

    def make_model(self, folder):
        model = tiny.save_model(folder, "llama", **real.WIDE_HEADS)
        return model, tiny.stock(model)

    async def sync(self, level=None, drain=0, everything=True):
        """Gives the engine, and the oracle, new weights."""
        await self.replica.pause(drain)
        if level:
            await self.replica.release(level)
            await self.replica.wake_weights()
        with torch.no_grad():
            for ours, theirs in zip(self.trainer.policy.parameters(), self.stock.parameters(), strict=True):
                ours.copy_(theirs.add_(0.02 * torch.randn_like(theirs)))
        await direct.sync(self.trainer, self.replica, version := next(self.versions), everything)
        if self.server:
            self.replica.expect(make_probe(self.trainer, self.probed)())
        await self.replica.resume(version)
        return version

    def run(self, coroutine):
        return self.loop.run_until_complete(coroutine)

    def generate(self, *requests):
        async def together():
            return await asyncio.gather(*map(self.engine.generate, requests), return_exceptions=True)

        return self.run(together())

    def assert_current(self, turn, start=0):
        expected = tiny.stock_logprobs(self.stock, turn.context, turn.ids, TEMPERATURE).tolist()
        assert turn.logprobs[start:] == pytest.approx(expected[start:], abs=2e-4)

    async def under_way(self, request):
        """Once a request that came later has ended, this one has some tokens too."""
        task = asyncio.create_task(self.engine.generate(request))
        await asyncio.sleep(0.05)
        await self.engine.generate(replace(SHORT, max_tokens=5))
        assert not task.done()
        return task


@pytest.fixture(scope="module", params=["builtin", *real.SERVERS])
def rig(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_REHEARSE", "1")
        patch.setattr(torch.cuda, "is_available", lambda: False)
        rig = Rig(tmp_path_factory.mktemp(request.param), *real.launching(request.param), *DEFERRING[request.param])
    try:
        assert isinstance(rig.generate(SHORT)[0], RunError), "It must not serve before its first sync."
        rig.run(rig.sync())
        yield rig
    finally:
        if rig.server:
            rig.server.close()
        rig.loop.close()


def test_after_a_sync_of_changes_it_serves_the_new_weights(rig):
    direct.connect(rig.trainer, rig.replica, replace(rig.route, delta=True))
    rig.run(rig.sync())
    rig.run(rig.sync(level=1, everything=False))
    rig.assert_current(*rig.generate(SHORT))
    direct.connect(rig.trainer, rig.replica, rig.route)


def test_logprobs_are_the_stock_models_at_the_temperature(rig):
    for request, turn in zip(requests := mixed_requests(), rig.generate(*requests), strict=True):
        assert (turn.context, len(turn.ids), turn.finish_reason) == (request.context, request.max_tokens, "length")
        rig.assert_current(turn)


def test_the_models_own_sampling_defaults_are_not_used(rig):
    # A server is asked directly, since its engine would go on after a reply that ends too soon.
    (turn,) = [rig.run(rig.server.api.generate("0" * 32, SHORT))] if rig.server else rig.generate(SHORT)
    assert len(turn.ids) == SHORT.max_tokens and set(turn.ids[:-1]) & set(ENDS)
    rig.assert_current(turn)
    ranked = tiny.stock_distributions(rig.stock, turn.context, turn.ids, TEMPERATURE).softmax(1).sort(descending=True)
    drawn = ranked.indices == torch.tensor(turn.ids)[:, None]
    assert (ranked.values.cumsum(1) - ranked.values)[drawn].max() > 0.7, "The tail is never drawn."


def test_greedy_and_top_k_of_one_take_the_likeliest(rig):
    for turn in rig.generate(
        replace(SHORT, temperature=0), replace(SHORT, id="k", top_k=1), replace(SHORT, id="p", top_p=1e-4)
    ):
        assert list(turn.ids) == tiny.stock_distributions(rig.stock, turn.context, turn.ids).argmax(1).tolist()


def test_truncation_does_not_change_the_logprobs(rig):
    if type(rig.server and rig.server.api).__name__ == "Vllm":
        pytest.skip("vLLM cannot at this temperature, and the config refuses it")
    rig.assert_current(*rig.generate(replace(SHORT, top_k=5, top_p=0.8)))


def test_a_seed_decides_its_sample_whatever_runs_beside_it(rig):
    turns = rig.generate(*(replace(SHORT, id=str(seed), seed=seed, max_tokens=12) for seed in range(8)))
    assert len({turn.ids for turn in turns}) == 8
    assert rig.generate(replace(SHORT, max_tokens=12))[0].ids == turns[3].ids


def test_a_request_can_be_extended_and_list_the_likeliest_ids(rig):
    request = replace(SHORT, alternatives=3, continues=True)
    (whole,), (start,) = rig.generate(request), rig.generate(replace(request, max_tokens=7))
    (extended,) = rig.generate(replace(request, begun=start))
    assert extended.ids == whole.ids
    rig.assert_current(extended)
    logprobs, ids = tiny.stock_distributions(rig.stock, whole.context, whole.ids, TEMPERATURE).topk(3)
    torch.testing.assert_close(torch.tensor(extended.alternatives), torch.stack([ids, logprobs], 2), atol=2e-4, rtol=0)


def test_stop_ids_and_strings(rig):
    ids, text = rig.generate(SHORT)[0].ids, rig.source.tokenizer.decode
    at = next(n for n in range(2, 38) if text(ids[n : n + 2]).isascii() and ids.index(ids[n]) == n)
    for changes, length in [
        ({"stop_ids": frozenset({0, ids[at]}) - {*ids[:at]}}, at + 1),
        ({"stop_ids": frozenset({ids[at]}), "max_tokens": at + 1}, at + 1),
        ({"stop": ("never said", text(ids[at : at + 2]))}, at + 2),
    ]:
        (turn,) = rig.generate(replace(SHORT, **changes))
        assert (turn.ids, turn.finish_reason) == (ids[:length], "stop")


@pytest.mark.parametrize("context", [(), (tiny.VOCABULARY,), (-1,), (5,) * 990])
def test_a_bad_request_harms_no_other(rig, context):
    good, bad = rig.generate(SHORT, replace(SHORT, id="bad", context=context))
    assert len(good.ids) == 40 and isinstance(bad, InputError)


def test_an_abort_returns_what_there_is_and_cancelling_frees_the_place(rig):
    async def play():
        aborted, cancelled = [await rig.under_way(replace(LONG, id=name)) for name in "ab"]
        cancelled.cancel()
        await rig.engine.abort("a")
        await rig.engine.abort("unknown")
        turn = await aborted
        await asyncio.sleep(0.6)
        return turn, await rig.engine.generate(replace(SHORT, id="b"))

    turn, reused = rig.run(play())
    assert turn.finish_reason == "abort" and 0 < len(turn.ids) < 900 and len(reused.ids) == 40
    rig.assert_current(turn)


@pytest.mark.parametrize("level", [None, 1, 2])
def test_after_a_sync_nothing_of_the_old_weights_is_served(rig, level):
    """At level 2 the weights are scrambled in between."""
    request = replace(LONG, max_tokens=8)
    (before,) = rig.generate(request)
    version = rig.run(rig.sync(level))
    (after,) = rig.generate(request)
    assert set(after.versions) == {version} and after.logprobs != before.logprobs
    rig.assert_current(after)


def test_a_request_outlives_a_sync_unless_it_is_drained(rig):
    async def across_a_sync(drain):
        task = await rig.under_way(replace(LONG, max_tokens=300))
        return await rig.sync(drain=drain), await task

    version, turn = rig.run(across_a_sync(drain=0))
    assert len(turn.ids) == 300 and sorted(set(turn.versions)) == [version - 1, version]
    rig.assert_current(turn, start=turn.versions.index(version))
    version, turn = rig.run(across_a_sync(drain=120))
    assert set(turn.versions) == {version - 1}


def test_requests_that_reach_a_paused_replica_wait(rig):
    async def play():
        await rig.replica.pause()
        assert list((await rig.replica.exchange([SHORT, LONG], ["long"]))[0]) == ["long"]
        await rig.sync()
        while not (ended := (await rig.replica.exchange([], []))[0]):
            pass
        return ended["short"]

    rig.assert_current(rig.run(play()))
