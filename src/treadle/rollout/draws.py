"""Which prompts have been drawn, and which of those have not been trained on yet."""

from collections.abc import Callable, Iterable

from treadle.records import Position, Prompt


class Draws:
    def __init__(self, prompt: Callable[[int], Prompt]) -> None:
        self._prompt = prompt
        self.seek(Position())

    def seek(self, position: Position) -> None:
        """Draws that were pending are made again, before any new ones."""
        self._cursor, self._again, self._pending = position.cursor, list(position.pending), set(position.pending)

    @property
    def position(self) -> Position:
        return Position(self._cursor, tuple(sorted(self._pending)))

    def take(self, count: int) -> list[tuple[int, Prompt]]:
        again, self._again = self._again[:count], self._again[count:]
        new = range(self._cursor, self._cursor + count - len(again))
        self._cursor = new.stop
        self._pending.update(new)
        return [(draw, self._prompt(draw)) for draw in (*again, *new)]

    def trained(self, draws: Iterable[int]) -> None:
        self._pending.difference_update(draws)
