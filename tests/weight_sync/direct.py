"""A sync with both its ends in this process, and no driver."""

import asyncio

from treadle.model.names import checkpoint_parts, stored_tensors
from treadle.weight_sync.channels import Receipt
from treadle.weight_sync.receiver import StagingReceiver


def connect(sender, receiver, settings):
    specs = sender.specs(merged=not settings.adapters)
    settings = settings.fitted(specs)
    ticket = receiver.accept(specs, settings, sender.offer(settings, 1), 1, 2)
    if isinstance(receiver, StagingReceiver):
        receiver.lead([ticket], settings.timeout)


async def sync(sender, receiver, version, everything=True):
    """Returns the bytes that were sent."""
    sent, received = await asyncio.gather(asyncio.to_thread(sender.send, everything), receiver.receive())
    assert received == Receipt() == await receiver.commit(version)
    return sent.sent


def weights_of(replica):
    """A built-in engine's, by their names on disk."""
    tensors, parts = stored_tensors(replica.policy.model), checkpoint_parts(replica.policy.model)
    return {part.name: part.of(tensors[name]) for name, group in parts.items() for part in group}
