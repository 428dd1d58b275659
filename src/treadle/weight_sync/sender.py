"""The trainer's end of a sync. It fills one bucket while the one before is on its way."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from treadle.accelerator.device import half_the_cores
from treadle.weight_sync.buckets import Spec, WeightSlice, checksum
from treadle.weight_sync.channels import CHANNELS, Channel, Receipt, TransferSettings
from treadle.weight_sync.delta import CHANGE_BYTES, Baseline, Delta, encode
from treadle.weight_sync.links import BrokenOff, Links

Header = dict[str, Any]  # Of a bucket: its `number` and `length`, and either the `sums` of its pieces or its `changes`.


class WeightSender(ABC):
    """What a worker inherits to send weights. Every rank gets every call."""

    device: torch.device
    _channel: Channel | None = None

    @abstractmethod
    def specs(self, merged: bool = True) -> list[Spec]:
        """Unless they are `merged` in, any adapters come last, as tensors of their own."""

    @abstractmethod
    def stream(self, merged: bool = True, base: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The tensors of `specs` in order, made one at a time, in any float type. Without `base`, only adapters."""

    @abstractmethod
    def owned(self) -> Iterable[tuple[str, WeightSlice]]:
        """Views of this rank's shards of a model that has no adapters. Just one rank owns each element."""

    def offer(self, settings: TransferSettings, receivers: int) -> Any:
        """Returns the ticket for its `receivers`. A rank that has none still helps to gather."""
        self._hang_up()
        specs = self.specs(merged=not settings.adapters)
        self._settings, self._buckets = settings, settings.cut(specs)
        self._baseline = (
            Baseline(specs, self.owned(), self.device) if settings.delta and not settings.adapters else None
        )
        if not receivers:
            return None
        self._channel, self._links = CHANNELS[settings.channel](settings, self.device), Links(settings.timeout)
        return self._channel.offer(), self._links.listen(self._channel.host, receivers)

    def join(self, ticket: Any, ends: int) -> None:
        if self._channel:
            self._channel.join(ticket[0], 0, ends)

    @torch.no_grad()
    @half_the_cores()
    def send(self, everything: bool) -> Receipt:
        """One whole sync. Unless it must send `everything`, the receivers are known to hold what it last sent."""
        delta = None
        if self._baseline and everything:
            self._baseline.reset()
        elif self._baseline:
            delta = self._baseline.advance()
        headers = self._changes(delta) if delta else self._weights(base=everything or not self._settings.adapters)
        try:
            return Receipt(sent=self._post(headers, delta.checksum if delta else None))
        except BrokenOff as error:
            reason = str(error)
        except BaseException:
            self._hang_up()
            raise
        self._hang_up()
        for _ in headers:  # The other ranks still gather.
            pass
        return Receipt(broken=reason)

    def _post(self, headers: Iterator[Header], whole: int | None) -> int:
        """No buffer is filled again before every receiver has said that it is done with it."""
        channel, sent = self._channel, list[int]()
        for header in headers:
            if channel:
                channel.send(header["number"], header["length"])
                if sent:
                    self._links.hear()
                self._links.tell(header)
                sent.append(header["length"])
        if channel:
            if sent:
                self._links.hear()
            channel.finish()
            self._links.tell({"end": whole})
        return sum(sent)

    def _weights(self, base: bool) -> Iterator[Header]:
        tensors = self.stream(not self._settings.adapters, base)
        for number, pieces in enumerate(self._buckets):
            if not (base or pieces[0].spec.adapter):
                continue
            sums = []
            for piece in pieces:
                if piece.start == 0:
                    name, tensor = next(tensors)
                    assert name == piece.spec.name
                if self._channel:
                    sums.append(checksum(piece.inside(self._channel.buffer(number)).copy_(piece.of(tensor))))
            yield {"number": number, "length": pieces[-1].end, "sums": torch.stack(sums).tolist() if sums else []}

    def _changes(self, delta: Delta) -> Iterator[Header]:
        assert self._baseline is not None
        limit, everywhere = self._settings.size // CHANGE_BYTES, CHANNELS[self._settings.channel].every_rank_sends
        for number, changes in enumerate(self._baseline.gather(delta, limit, everywhere)):
            if self._channel:
                data, layout = encode(changes)
                self._channel.buffer(number)[: len(data)] = data
                yield {"number": number, "length": len(data), "changes": layout}

    def _hang_up(self) -> None:
        if self._channel:
            self._links.close()
            self._channel.close()
            self._channel = None
