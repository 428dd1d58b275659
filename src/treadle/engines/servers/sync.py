"""A weight sync to servers, as the driver sees it. Each ends by telling them what the trainer makes of a probe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from treadle.cluster.workers import WorkerGroup
from treadle.devices.files import replacing, write_files
from treadle.engines.sync import Sync
from treadle.protocols import Learner
from treadle.records import Ask, Ids, Turn
from treadle.weights.channels import Route

PROBE_TOKENS = 128


def make_probe(learner: Learner, prompt: Ids) -> Callable[[], Turn]:
    """The end of a real prompt: rounding is larger on random tokens."""
    tokens = prompt[-PROBE_TOKENS:] if len(prompt) > 8 else tuple(range(100, 132))
    turn = Turn(tokens[:1], tokens[1:], (), (), "stop")
    return lambda: replace(turn, logprobs=tuple(learner.score([turn], Ask(temperature=1)).logprob.tolist()))


class StagedSync(Sync):
    """To servers that we started. Each bucket is loaded as soon as all their devices have it."""

    def __init__(self, trainer: WorkerGroup, engines: WorkerGroup, route: Route, probe: Callable[[], Turn]) -> None:
        super().__init__(trainer, engines, replace(route, whole=True))
        self._probe = probe

    def run(self, version: int) -> None:
        super().run(version)
        self._engines.call("expect", self._probe())

    def _received(self, number: int) -> None:
        span, leaders = self._engines.span, self._engines.leaders
        self._wait([self._engines.send_to(n, "load", number, self._accepted[n : n + span]) for n in leaders])


@dataclass(frozen=True)
class FolderSync:
    """To servers that were already running, which load a Hugging Face folder."""

    learner: Learner
    engines: WorkerGroup
    folder: Path
    description: Mapping[str, bytes]
    probe: Callable[[], Turn]

    def run(self, version: int) -> None:
        with replacing(self.folder) as draft:
            write_files(draft, self.description)
            self.learner.export(draft)
        self.engines.call("reload", self.folder, version)
        self.engines.call("expect", self.probe())
