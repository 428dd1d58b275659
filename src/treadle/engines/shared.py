"""Weight sync where there is nothing to send: the engine reads the very tensors that the trainer updates."""

from treadle.devices.threads import Background
from treadle.engines.builtin.engine import BuiltinEngine


class SharedWeights:
    def __init__(self, engine: BuiltinEngine, background: Background) -> None:
        self._engine = engine
        self._background = background

    def release(self) -> None:
        self._background.run(self._engine.flush())

    def publish(self, version: int) -> None:
        self._background.run(self._engine.serve(version))


class NoEngine:
    """For a run that never samples."""

    def release(self) -> None:
        pass

    def publish(self, version: int) -> None:
        pass
