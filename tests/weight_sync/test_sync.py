"""Each channel between real processes, with two plain tensors for a model."""

import asyncio
import os
import signal
import time

import pytest
import torch

import treadle
from treadle.accelerator.device import pick_device
from treadle.errors import WorkerLost
from treadle.runtime.workers import WorkerGroup
from treadle.weight_sync.buckets import Spec, WeightSlice
from treadle.weight_sync.channels import TransferSettings
from treadle.weight_sync.receiver import StagingReceiver, WeightReceiver
from treadle.weight_sync.sender import WeightSender
from treadle.weight_sync.transfer import BucketTransfer, StagedTransfer


class Sender(WeightSender):
    def __init__(self):
        self.device, self.act = pick_device(), lambda: None
        self.held = {
            "a": torch.full((8, 32), 1.001, device=self.device),
            "b": torch.full((8, 32), 2.001, device=self.device),
        }

    def specs(self, merged=True):
        return [Spec(name, (8, 32), torch.bfloat16) for name in "ab"]

    def stream(self, merged=True, base=True):
        yield "a", self.held["a"]
        self.act()
        yield "b", self.held["b"]

    def owned(self):
        return [(name, WeightSlice.whole(tensor)) for name, tensor in self.held.items()]

    def change(self, value):
        self.held["a"][2], self.held["b"][7, 31] = value, value


class Receiver(WeightReceiver):
    def __init__(self):
        self.device, self.act = pick_device(), lambda: None

    def reset(self, names="ab", rows=8):
        self.held = {name: torch.zeros(rows, 32, dtype=torch.bfloat16, device=self.device) for name in names}

    def targets(self, specs, settings):
        return {name: WeightSlice.whole(tensor) for name, tensor in self.held.items()}

    def _place(self, piece, received):
        time.sleep(0.05 * int(os.environ["RANK"]))
        self.act()
        super()._place(piece, received)

    def values(self):
        return self.verified, {name: tensor.unique().tolist() for name, tensor in self.held.items()}


class Staging(Receiver, StagingReceiver):
    """Its server reads what each device has staged, which is a file that names the bucket."""

    def accept(self, specs, settings, *rest):
        super().accept(specs, settings, *rest)
        self.staged, self.loaded, self.probe = settings.folder / os.environ["RANK"], [], None
        return {"file": self.staged}

    async def arrived(self, number):
        self.staged.write_text(str(number))
        await self.hand_over(number)

    async def load(self, number, tickets):
        await asyncio.sleep(0.1)
        self.loaded.append([int(ticket["file"].read_text()) for ticket in tickets])

    def expect(self, probe):
        self.probe = probe

    reload = None


@pytest.fixture(scope="module")
def pool(cluster):
    return cluster.reserve(2)


@pytest.fixture(scope="module")
def ends(pool):
    return pool.start(Sender, role="train", backend=None), pool.start(Receiver, role="rollout", backend=None)


def check_channel(senders, receivers, channel, folder):
    receivers.call("reset")
    sync = BucketTransfer(senders, receivers, TransferSettings(channel, 256, folder, 60))
    for version in (1, 2):
        sync.run(version)
        assert receivers.call("values") == [(version, {"a": [1], "b": [2]})] * receivers.size
        receivers.run(lambda receiver: [tensor.zero_().numel() for tensor in receiver.held.values()])


def check_delta(senders, receivers, channel, folder):
    receivers.call("reset")
    sync = BucketTransfer(senders, receivers, TransferSettings(channel, 512, folder, 60, delta=True))
    sync.run(0)
    for version in (3, 4):
        senders.call("change", version)
        sync.run(version)
        assert receivers.call("values") == [(version, {"a": [1, version], "b": [2, version]})] * receivers.size
        assert sync.sent == 33 * 4 + 3 * 16
    sync.run(5)
    assert sync.sent == 0
    return sync


@pytest.mark.parametrize("channel", ["shared", "broadcast", "disk"])
def test_only_changes_travel_until_a_replica_is_found_to_differ(ends, channel, tmp_path, caplog):
    senders, receivers = ends
    sync = check_delta(senders, receivers, channel, tmp_path)
    receivers.run(lambda it: it.held["b"][0, 0].add_(int(os.environ["RANK"])).item())  # Where nothing changes.
    senders.run(restore)
    sync.run(6)
    assert sync.sent > 1024 and "the weights of rollout rank 1 do not match" in caplog.text
    assert receivers.call("values") == [(6, {"a": [1], "b": [2]})] * 2


def restore(sender):
    sender.held["a"].fill_(1.001)
    sender.held["b"].fill_(2.001)


@pytest.mark.slow
def test_a_server_loads_a_bucket_while_all_its_devices_have_it(pool, ends, tmp_path):
    servers = pool.start(Staging, role="rollout", backend=None)
    servers.span = 2
    servers.call("reset")
    StagedTransfer(ends[0], servers, TransferSettings("disk", 512, tmp_path, 60), lambda: "probe").run(1)
    found = servers.run(lambda it: (it.loaded, it.verified, it.probe))
    assert found == [([[0, 0], [1, 1]], 1, "probe"), ([], 1, None)]
    servers.close()


def test_the_drivers_calls_do_not_grow_with_the_buckets(ends, tmp_path, monkeypatch):
    ends[1].call("reset")
    sync, calls, send = BucketTransfer(*ends, TransferSettings("disk", 64, tmp_path, 60)), [], WorkerGroup.send_to
    monkeypatch.setattr(WorkerGroup, "send_to", lambda *args: calls.append(args[2].__name__) or send(*args))
    sync.run(1)
    assert calls == ["send"] * 2 + ["receive"] * 2 + ["commit"] * 2


@pytest.mark.parametrize("channel", ["shared", "broadcast", "disk"])
def test_no_buffer_is_filled_again_before_a_slow_receiver_has_read_it(ends, channel, tmp_path):
    check_channel(*ends, channel, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("channel", ["shared", "broadcast", "disk"])
def test_cuda_ipc_and_nccl(cluster, channel, tmp_path):
    if channel == "broadcast" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with treadle.Cluster(device="gpu") as gpus:
        first = gpus.reserve(1)
        second = gpus.reserve(1) if channel == "broadcast" else first
        ends = first.start(Sender), second.start(Receiver, backend=None)
        check_channel(*ends, channel, tmp_path)
        check_delta(*ends, channel, tmp_path)


@pytest.mark.parametrize(
    ("held", "message"),
    [
        (("a",), "offers the tensor b, which the engine does not have"),
        (("abc",), "needs the tensor c, which the trainer does not offer"),
        (("ab", 9), r"a is \(8, 32\) in the trainer and \(9, 32\)"),
    ],
)
def test_a_missing_unknown_or_misshapen_tensor_raises(ends, held, message, tmp_path):
    ends[1].call("reset", *held)
    with pytest.raises(treadle.RunError, match=message):
        BucketTransfer(*ends, TransferSettings("disk", 256, tmp_path, 60))


def test_weights_that_arrive_changed_are_never_verified(ends, tmp_path):
    def alias(receiver):
        receiver.held["a"] = receiver.held["b"]

    ends[1].call("reset")
    ends[1].run(alias)
    with pytest.raises(treadle.RunError, match="engine's a does not match the trainer's checksum"):
        BucketTransfer(*ends, TransferSettings("disk", 256, tmp_path, 60)).run(1)
    assert [verified for verified, _ in ends[1].call("values")] == [None, None]


@pytest.mark.parametrize(
    ("act", "verb"),
    [
        (lambda: 1 / 0, "failed"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "died"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), "froze"),
    ],
    ids=["raise", "kill", "freeze"],
)
@pytest.mark.slow
def test_a_rank_that_fails_in_a_sync_is_named(pool, ends, act, verb, tmp_path):
    senders = pool.start(Sender, role="train", backend=None, silence=2)
    senders.run(lambda sender: setattr(sender, "act", act) if os.environ["RANK"] == "1" else None)
    ends[1].call("reset")
    with pytest.raises(treadle.RunError, match=f"^train rank 1 {verb} during the weight sync"):
        BucketTransfer(senders, ends[1], TransferSettings("shared", 256, tmp_path, 60)).run(1)
    senders.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("channel", "number"),
    [
        ("shared", signal.SIGSTOP),
        ("broadcast", signal.SIGKILL),
        ("broadcast", signal.SIGSTOP),
        ("disk", signal.SIGKILL),
    ],
)
def test_after_an_engine_is_lost_in_a_sync_only_it_needs_replacing(pool, ends, channel, number, tmp_path):
    def doom(receiver):
        if os.environ["RANK"] == "1":
            receiver.act = lambda: os.kill(os.getpid(), number)

    receivers = pool.start(Receiver, role="rollout", backend=None, silence=4)
    receivers.call("reset")
    receivers.run(doom)
    with pytest.raises(WorkerLost, match=r"^rollout rank 1 (died|froze) during the weight sync") as caught:
        BucketTransfer(ends[0], receivers, TransferSettings(channel, 256, tmp_path, 60)).run(1)
    assert (caught.value.lost, caught.value.stuck) == ({("rollout", 1)}, set())
    receivers.replace([1])
    check_channel(ends[0], receivers.ready(), channel, tmp_path)
    receivers.close()
