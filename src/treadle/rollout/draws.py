"""Which prompts have been drawn, and which of those have not been trained on yet."""

from collections.abc import Callable, Iterable

from treadle.records import Position, Prompt


class Draws:
    def __init__(self, prompt: Callable[[int], Prompt | None]) -> None:
        """A draw that has no prompt is passed over."""
        self._prompt = prompt
        self.seek(Position())

    def seek(self, position: Position) -> None:
        """Draws that were pending are made again, before any new ones."""
        self._cursor, self._again, self._pending = position.cursor, list(position.pending), set(position.pending)

    @property
    def position(self) -> Position:
        return Position(self._cursor, tuple(sorted(self._pending)))

    def take(self, count: int) -> list[tuple[int, Prompt]]:
        taken: list[tuple[int, Prompt]] = []
        while len(taken) < count:
            if not self._again:
                self._again.append(self._cursor)
                self._cursor += 1
            self._pending.discard(draw := self._again.pop(0))
            if (prompt := self._prompt(draw)) is not None:
                self._pending.add(draw)
                taken.append((draw, prompt))
        return taken

    def trained(self, draws: Iterable[int]) -> None:
        self._pending.difference_update(draws)
