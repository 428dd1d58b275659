"""How far a long loop has got, for whatever shows it."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_EVERY = 500

# Each is given what is being done, or None at its end, then how many items are done, and of how many if that is known.
watchers: list[Callable[[str | None, int, int | None], None]] = []


def counted(items: Iterable[T], doing: str, total: int | None = None) -> Iterator[T]:
    done = 0
    try:
        for done, item in enumerate(items, 1):
            if done % _EVERY == 0:
                for watcher in watchers:
                    watcher(doing, done, total)
            yield item
    finally:
        for watcher in watchers:
            watcher(None, done, total)
