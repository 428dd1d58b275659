"""How a check ends. It returns what it measured, or raises."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


class Skipped(Exception):
    """This machine lacks what the check needs."""


class Failed(Exception):
    """The check ran, and its result is wrong."""


def within(what: str, error: float, limit: float) -> str:
    if not error <= limit:
        raise Failed(f"{what} is {error:.2g}, and rounding explains {limit:g}")
    return f"{what} is {error:.1g}"
