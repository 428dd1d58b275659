"""Routing among replicas. Here each is a worker that only says who it is."""

import asyncio
import os

import pytest

from treadle.engines.router import ReplicaRouter
from treadle.records import Request, Turn


class Echo:
    """A request with seed 0 stays open until it is aborted."""

    async def exchange(self, requests, aborts):
        await asyncio.sleep(0.01)
        ended = {request.id: "stop" for request in requests if request.seed} | dict.fromkeys(aborts, "abort")
        return {name: Turn((), (int(os.environ["RANK"]),), (), (), reason) for name, reason in ended.items()}, 0


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def replicas(cluster):
    return cluster.reserve(2).start(Echo, backend=None)


def test_a_group_goes_whole_to_the_least_loaded_replica(replicas):
    lengths = {"long": 100, "a": 10, "b": 10, "c": 90, "d": 10}
    requests = [Request(f"{g}{n}", (1,), 1, length, group=g) for g, length in lengths.items() for n in range(2)]

    async def ranks(fleet):
        return [turn.ids[0] for turn in await asyncio.gather(*map(fleet.generate, requests))]

    assert asyncio.run(ranks(ReplicaRouter(replicas, print))) == [0, 0, 1, 1, 1, 1, 1, 1, 0, 0]


def test_an_abort_reaches_the_replica(replicas):
    async def aborted(fleet):
        task = asyncio.create_task(fleet.generate(Request("r", (1,), 0, 5)))
        await asyncio.sleep(0.1)
        await fleet.abort("r")
        return await task

    assert asyncio.run(aborted(ReplicaRouter(replicas, print))).finish_reason == "abort"
