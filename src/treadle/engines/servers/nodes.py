"""The driver's part in starting a server that spans nodes: it tells each node's worker where the first one waits."""

from collections.abc import Sequence
from concurrent import futures
from dataclasses import replace

from treadle.engines.servers.replica import ServerWorker
from treadle.errors import InputError
from treadle.runtime.waiting import wait
from treadle.runtime.workers import START_SECONDS, WorkerGroup

POLL_SECONDS = 1


def start_across_nodes(key: str, group: WorkerGroup[ServerWorker], ranks: Sequence[int]) -> None:
    """`ranks` are new workers, of whole servers. Those of a server on one node have started it themselves."""
    offers = dict(
        zip(ranks, wait([group.send_to(rank, ServerWorker.offer_nodes) for rank in ranks], "start"), strict=True)
    )
    starting, followers = [], []
    for first in ranks[:: group.span]:
        own = [offers[rank] for rank in range(first, first + group.span)]
        if len({it and it.count for it in own}) > 1:
            raise InputError(f"A server's {group.span} devices are spread unevenly over nodes. Set {key}.nodes.")
        for number in range(own[0].count if own[0] else 0):
            rank = first + number * group.span // own[0].count
            call = group.send_to(rank, ServerWorker.start, replace(own[0], rank=number))
            starting.append(
                replace(call, timeout=call.timeout + START_SECONDS, silence=max(call.silence, START_SECONDS))
            )
            followers += [rank] if number else []
    # The first node would wait for a part that has died until its own deadline.
    while futures.wait([call.reply for call in starting], POLL_SECONDS).not_done:
        if any(call.reply.done() and (call.reply.exception() or call.reply.result().failure) for call in starting):
            break
        wait([group.send_to(rank, ServerWorker.check_part) for rank in followers], "start")
    wait(starting, "start")
