"""What people call their columns. In each list, the first that a row has wins."""

import functools
import re
from collections.abc import Mapping
from typing import Any

Row = dict[str, Any]

CONVERSATION = ("messages", "conversations", "conversation")
PROMPT = (*CONVERSATION, "prompt", "question", "problem", "query", "instruction", "input")
ANSWER = ("reward_model.ground_truth", "answer", "final_answer", "ground_truth", "solution", "label")
ANSWER += ("answers", "answer_key", "target", "targets")  # type: ignore[assignment]
RESPONSE = ("response", "output", "completion", "text", "content")
SYSTEM = ("system", "system_prompt")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
# A table's cell holds these as JSON, or as Python prints them.
NESTED = (*CONVERSATION, "prompt", "teacher_prompt", "history", "tools", "chat_template_kwargs")
NESTED += ("reward_model", "extra_info", "metadata", "env_config")  # type: ignore[assignment]


@functools.lru_cache(maxsize=1024)
def normal(name: str) -> str:
    """`Ground Truth` and `groundTruth` are `ground_truth`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip(" \t\n\xa0\ufeff\u200b:*#")).lower()


def column(row: Any, name: str) -> Any:
    """A column's value, however its name is spelt, or None. A dotted name reaches into an object."""
    if not isinstance(row, Mapping):
        return None
    if name not in row:
        name = next((key for key in row if normal(key) == normal(name)), name)
    if name in row:
        return None if row[name] != row[name] else row[name]  # pandas writes an empty cell as NaN.
    outer, dot, inner = name.partition(".")
    return column(column(row, outer), inner) if dot else None
