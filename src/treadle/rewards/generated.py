"""The built-in `reasoning_gym` reward: each of that library's tasks has a verifier of its own."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from reasoning_gym.factory import create_dataset

from treadle.chat.answers import untagged


def score(reply: str, row: Mapping[str, Any]) -> float:
    """Of the reply's last `<answer>`, or else all of it. A file's rows name their task as the library's own do."""
    made = row.get("reasoning_gym") or {"task": row["metadata"]["source_dataset"], "options": {}}
    verifier = _dataset(made["task"], json.dumps(made["options"]))
    if made["task"] in ("arc_agi", "rearc"):  # They compare a grid of tuples, which JSON has made into lists.
        row = {**row, "metadata": row["metadata"] | {"output": tuple(map(tuple, row["metadata"]["output"]))}}
    return float(verifier.score_answer(untagged(reply).strip(), dict(row)))


@functools.cache
def _dataset(task: str, options: str) -> Any:
    return create_dataset(task, size=1, seed=0, **json.loads(options))
