"""Rows as they are understood, with no model at hand: for `treadle data` and `treadle score`."""

import statistics
from array import array
from collections import Counter
from collections.abc import Iterator

from treadle.chat.messages import text_of
from treadle.config.data import DataConfig
from treadle.data import layouts
from treadle.data.layouts import as_messages, column, normal
from treadle.data.rows import Rows
from treadle.errors import InputError, at_line
from treadle.records import Prompt
from treadle.system.progress import counted

_SHOWN_ROWS, _SHOWN_CHARACTERS = 3, 600


def understood(rows: Rows, data: DataConfig) -> Iterator[Prompt]:
    for index in _indices(rows):
        with at_line(*rows.place(index)):
            row = rows.read(index)
            messages, answer = layouts.understand(row, data, rows.place(index)[0])
        yield Prompt((), messages, answer, row, *rows.place(index))


def with_completions(rows: Rows, data: DataConfig) -> Iterator[tuple[Prompt, str]]:
    """A row needs no prompt here, and its completion is never taken for its answer."""
    for index in _indices(rows):
        with at_line(*rows.place(index)):
            whole = rows.read(index)
            name = data.columns.response or "completion"
            row = {key: value for key, value in whole.items() if normal(key) != normal(name)}
            if len(row) == len(whole):
                raise InputError(
                    f"this row has no `{name}` to grade. Its columns are: {', '.join(row)}. "
                    "Name one in data.columns.response."
                )
            given = column(whole, name)
            completion = "" if given is None else layouts.as_text(as_messages(given)[-1]["content"])
            if layouts.prompt_column(row, data.columns):
                messages, answer = layouts.understand(row, data, rows.place(index)[0])
            else:
                messages, answer = [], layouts.answer_of(row, data.columns)
        yield Prompt((), messages, answer, whole, *rows.place(index)), completion


def summary(rows: Rows, data: DataConfig) -> Iterator[str]:
    seen, lengths, shown = set(), array("q"), list[Prompt]()
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in ("prompt", "answer", "columns")}
    for prompt in understood(rows, data):
        seen.add(hash(repr(prompt.messages)))
        lengths.append(sum(len(text_of(message["content"])) for message in prompt.messages))
        row = dict(prompt.row)
        counts["prompt"][f"`{layouts.prompt_column(row, data.columns)}`"] += 1
        name = layouts.answer_column(row, data.columns)
        origin = f"`{name}`" if name else "the last message"
        counts["answer"]["nowhere" if prompt.answer is None else origin] += 1
        counts["columns"].update(row.keys())
        shown += [prompt] if len(shown) < _SHOWN_ROWS else []
    for prompt in shown:
        yield f"{prompt.file}:{prompt.line}"
        yield from (f"  {message['role']}: {_short(text_of(message['content']))}" for message in prompt.messages)
        yield f"  gold answer: {'(none)' if prompt.answer is None else _short(str(prompt.answer))}\n"
    yield f"{len(lengths):,} rows, of which {len(lengths) - len(seen):,} are duplicates of an earlier prompt."
    yield f"Columns: {', '.join(counts['columns'])}."
    for kind in ("prompt", "answer"):
        yield f"The {kind} is from {', '.join(f'{name} ({count:,} rows)' for name, count in counts[kind].items())}."
    yield (
        f"Prompt length in characters: shortest {min(lengths):,}, median {statistics.median_low(lengths):,}, "
        f"longest {max(lengths):,}."
    )


def _indices(rows: Rows) -> Iterator[int]:
    return counted(map(int, rows.chosen), "checking", len(rows.chosen))


def _short(text: str) -> str:
    extra = len(text) - _SHOWN_CHARACTERS
    return (text if extra <= 0 else f"{text[:_SHOWN_CHARACTERS]} [and {extra:,} characters]").replace("\n", "\n    ")
