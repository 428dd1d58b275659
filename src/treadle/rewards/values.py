"""All that a reward can ask to be told of one completion."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from treadle.records import Prompt, Turn
from treadle.rewards.text import reply_of


class Decoder(Protocol):
    def verbatim(self, ids: Sequence[int]) -> str: ...

    def text(self, ids: Sequence[int]) -> str: ...


def values_of(prompt: Prompt, turns: Sequence[Turn], decoder: Decoder, max_tokens: int) -> dict[str, Any]:
    """The row's columns, and over them our own names and verl's."""
    last, row = turns[-1], prompt.row
    rendered, completion = decoder.verbatim(last.context), decoder.text(last.ids)
    given = row["reward_model"] if isinstance(row.get("reward_model"), dict) else {}
    return {
        "data_source": Path(prompt.file).stem,
        "solution": prompt.answer,
        **columns_of(row),
        "row": row,
        "messages": prompt.messages,
        "prompt": rendered,
        "prompt_ids": list(last.context),
        "completion": completion,
        "completion_ids": list(last.ids),
        "reply": reply_of(rendered, completion),
        "max_tokens": max_tokens,
        "finish_reason": last.finish_reason,
        "answer": prompt.answer,
        "solution_str": completion,
        "ground_truth": given.get("ground_truth", prompt.answer),
        "extra_info": row.get("extra_info") or {},
    }


def columns_of(row: Any) -> dict[str, Any]:
    """A spreadsheet's `Test Code` can also be asked for as `test_code`."""
    return {"_".join(name.lower().split()): value for name, value in row.items()} | dict(row)
