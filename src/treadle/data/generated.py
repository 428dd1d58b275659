"""Rows that reasoning-gym generates, from a source like `reasoning-gym::chain_sum?max_terms=3#500`."""

import dataclasses
import json
from collections.abc import Iterator
from urllib.parse import parse_qsl

from treadle.data.layouts import Row
from treadle.errors import InputError, suggest, summary

PREFIX = "reasoning-gym::"
DEFAULT_ROWS, MAX_ROWS = 1000, 1_000_000


def generate(place: str, count: int | None, seed: int, held_out: bool) -> Iterator[tuple[int, Row]]:
    """Its task n comes from the seed plus n, so the seeds of two sets are `MAX_ROWS` apart."""
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ModuleNotFoundError:
        raise InputError(f"{place} needs reasoning-gym. Install Treadle with its `reasoning-gym` extra.") from None
    name, _, query = place.removeprefix(PREFIX).partition("?")
    if name not in DATASETS:
        raise InputError(f"{place}: reasoning-gym has no task `{name}`. {suggest(name, DATASETS)}")
    options = {key: _value(text) for key, text in parse_qsl(query, keep_blank_values=True)}
    known = {field.name for field in dataclasses.fields(DATASETS[name][1])} - {"seed", "size"}
    for key in sorted(options.keys() - known):
        advice = {"seed": "Set data.seed.", "size": "Write #N after it."}.get(key) or suggest(key, known)
        raise InputError(f"{place}: `{key}` is no option of {name}. {advice}")
    if (size := count or DEFAULT_ROWS) > MAX_ROWS:
        raise InputError(f"{place}: the number after # must be at most {MAX_ROWS:,}.")
    try:
        tasks = create_dataset(name, size=size, seed=(2 * seed + held_out) % 2000 * MAX_ROWS, **options)
        for number, task in enumerate(tasks, 1):
            yield number, {**task, "reasoning_gym": {"task": name, "options": options}}
    except Exception as error:  # It checks its options with assertions, and a wrong type can raise anything.
        raise InputError(f"{place}: reasoning-gym cannot make these tasks. {summary(error)}") from None


def _value(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return {"True": True, "False": False}.get(text, text)
