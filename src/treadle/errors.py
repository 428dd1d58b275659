"""The ways that a run ends badly. Any other exception is a bug, and keeps its traceback."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from difflib import get_close_matches


class InputError(ValueError):
    """The user's input is wrong. The message names the file, line or key, and the command exits with 2."""


class RunError(RuntimeError):
    """The run failed for a reason that the message explains in full. The command exits with 1."""


class WorkerFailed(RunError):
    """A worker's code raised an exception. The message goes on to say where the other ranks were."""

    def __init__(self, cause: str, stacks: Iterable[str] = ()) -> None:
        super().__init__("\n".join([cause, *stacks]))
        self.cause = cause


class Unavailable(InputError):
    """The config may be sound, but this machine or cluster lacks what it asks for."""


class WorkerLost(RunError):
    """A worker died, froze or never finished. Unlike an exception in its code, that may not happen a second time."""

    def __init__(self, message: str, lost: Set[tuple[str, int]], stuck: Set[tuple[str, int]] = frozenset()) -> None:
        super().__init__(message)
        self.lost = lost  # Each is a role and a rank.
        self.stuck = stuck  # Those that were left in the middle of a call.


class OutOfMemory(WorkerLost):
    """A rank ran out of memory and left the others in a collective. All must start again, with smaller settings."""

    def __init__(self, message: str, remedy: Mapping[str, int | bool]) -> None:
        super().__init__(message, set())
        self.remedy = remedy  # Keys of `train`.


class Diverged(RunError):
    """An engine cannot sample, since the weights overflow."""

    def __init__(
        self, message: str = "The model's logits are not finite. If it has been training, lower optimizer.lr."
    ) -> None:
        super().__init__(message)


class WentBack(RunError):
    """The guard has taken the run back from the middle of a step, so the body of the loop cannot go on."""


class Superseded(RunError):
    """Another command has taken over the place where this one keeps its checkpoints."""


class Preempted(Exception):
    """The run has been asked to save and stop."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a misspelt word, or else lists them all."""
    choices = sorted(choices)
    lowered = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(word.lower(), lowered, n=1):
        return f"Did you mean `{lowered[nearest[0]]}`?"
    return f"The choices are: {', '.join(choices)}."


def summary(error: BaseException) -> str:
    """A library's exception, cut down to what fits inside one of our messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def printable(text: str) -> str:
    """Text from a user or a model, with its control characters spelt out so that a terminal does not obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


@contextlib.contextmanager
def at_line(file: str, line: int) -> Iterator[None]:
    """Put that place before the message of any `InputError` from the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}:{line}: {error}") from None
