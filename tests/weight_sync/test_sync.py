"""Each channel between real processes, with two plain tensors for a model."""

import os
import signal
import time

import pytest
import torch

import treadle
from treadle.accelerator.device import pick_device
from treadle.weight_sync.channels import Spec, TransferSettings
from treadle.weight_sync.driver import BucketTransfer
from treadle.weight_sync.endpoints import WeightReceiver, WeightSender, WeightSlice


class Sender(WeightSender):
    def __init__(self):
        self.device, self.act = pick_device(), lambda: None

    def specs(self):
        return [Spec(name, (8, 32), torch.bfloat16) for name in "ab"]

    def stream(self):
        yield "a", torch.full((8, 32), 1.001, device=self.device)
        self.act()
        yield "b", torch.full((8, 32), 2.001, device=self.device)


class Receiver(WeightReceiver):
    def __init__(self):
        self.device = pick_device()

    def reset(self, names="ab", rows=8):
        self.held = {name: torch.zeros(rows, 32, dtype=torch.bfloat16, device=self.device) for name in names}

    def targets(self):
        return {name: WeightSlice.whole(tensor) for name, tensor in self.held.items()}

    def receive(self, number):
        time.sleep(0.1 * int(os.environ["RANK"]))
        super().receive(number)

    def values(self):
        return self.verified, {name: tensor.unique().tolist() for name, tensor in self.held.items()}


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
        check_channel(first.start(Sender, backend=None), second.start(Receiver, backend=None), channel, tmp_path)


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
