"""A sweep's grid: each `KEY=A,B,C` gives a key its values, and every combination is a run."""

import hashlib
import itertools
import math
import re
from collections.abc import Sequence

from treadle.errors import InputError

MAX_RUNS = 1000
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|.""", re.DOTALL)


def grid_of(axes: Sequence[str]) -> dict[str, list[str]]:
    """By the name of its folder, each run's overrides. The last axis varies fastest."""
    values: dict[str, list[str]] = {}
    for axis in axes:
        key, equals, text = (part.strip() for part in axis.partition("="))
        own = _split(text)
        if not (key and equals and all(own)):
            raise InputError(f"--grid is `{axis}`. Write a key and its values, such as optimizer.lr=1e-6,3e-6.")
        if key in values or len(set(own)) < len(own):
            raise InputError(f"--grid: `{key}`, or one of its values, is given twice.")
        if key == "output_dir":
            raise InputError("--grid: output_dir cannot vary. Each run gets a folder inside it.")
        values[key] = [f"{key}={value}" for value in own]
    if not 2 <= (count := math.prod(map(len, values.values()))) <= MAX_RUNS:
        raise InputError(f"A sweep has 2 to {MAX_RUNS:,} runs, and --grid and --seeds make {count:,}.")
    return {",".join(map(_folder_name, point)): list(point) for point in itertools.product(*values.values())}


def _split(text: str) -> list[str]:
    """At each comma that is in no brackets or quotes."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _folder_name(override: str) -> str:
    """One that had to be changed ends with a hash, so that no two meet."""
    safe = re.sub(r"[^a-z0-9_.=+-]+", "_", override.lower())[:48]
    return safe if safe == override else f"{safe}-{hashlib.sha256(override.encode()).hexdigest()[:6]}"
