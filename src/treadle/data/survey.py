"""Rows as they are understood, with no model at hand: for `treadle data` and `treadle score`."""

import statistics
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from treadle.chat.messages import text_of
from treadle.config.data import DataConfig
from treadle.data import layouts
from treadle.data.chats import Chat, chats_of, is_pair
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


def with_layout(rows: Rows, data: DataConfig) -> DataConfig:
    """Unless `data.layout` is given, rows are pairs if the first is one."""
    with at_line(*rows.place(first := int(rows.chosen[0]))):
        pairs = "layout" not in data.model_fields_set and is_pair(rows.read(first), data)
    return data.model_copy(update={"layout": "pairs"}) if pairs else data


def as_objects(rows: Rows, data: DataConfig) -> Iterator[dict[str, Any]]:
    if data.layout == "prompts":
        return ({"messages": prompt.messages, "answer": prompt.answer} for prompt in understood(rows, data))
    return (_parts(chats) for _, chats in _chats(rows, data))


def _chats(rows: Rows, data: DataConfig) -> Iterator[tuple[str, list[Chat]]]:
    for index in _indices(rows):
        file, line = rows.place(index)
        with at_line(file, line):
            chats = chats_of(rows.read(index), data, file)
        yield f"{file}:{line}", chats


def _parts(chats: list[Chat]) -> dict[str, Any]:
    first, *others = chats
    if not others:
        return {"messages": first.messages}
    chosen, rejected = (chat.messages[chat.start :] for chat in chats)
    return {"messages": first.messages[: first.start], "chosen": chosen, "rejected": rejected}


def _summary_of_chats(rows: Rows, data: DataConfig) -> Iterator[str]:
    lengths, turns, alike = array("q"), 0, 0
    for place, chats in _chats(rows, data):
        if len(lengths) < _SHOWN_ROWS:
            yield place
            for part, messages in _parts(chats).items():
                label = "" if part == "messages" else f"{part} "
                yield from (f"  {label}{it['role']}: {_short(text_of(it['content']))}" for it in messages)
            yield ""
        lengths.append(max(sum(len(text_of(it["content"])) for it in chat.messages) for chat in chats))
        turns += sum(len(chat.trained) for chat in chats)
        alike += chats[0] in chats[1:]
    yield f"{len(lengths):,} {data.layout}, with {turns:,} assistant turns to train on."
    if alike:
        yield f"In {alike:,} of them the chosen and the rejected are the same, which teaches nothing."
    yield _lengths("Length", lengths)


def summary(rows: Rows, data: DataConfig) -> Iterator[str]:
    if data.layout != "prompts":
        yield from _summary_of_chats(rows, data)
        return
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
    yield _lengths("Prompt length", lengths)
    if counts["answer"]["the last message"]:
        yield "To see these rows as `sft` reads them, add data.layout=chats."


def _lengths(what: str, lengths: Sequence[int]) -> str:
    shortest, median, longest = min(lengths), statistics.median_low(lengths), max(lengths)
    return f"{what} in characters: shortest {shortest:,}, median {median:,}, longest {longest:,}."


def _indices(rows: Rows) -> Iterator[int]:
    return counted(map(int, rows.chosen), "checking", len(rows.chosen))


def _short(text: str) -> str:
    extra = len(text) - _SHOWN_CHARACTERS
    return (text if extra <= 0 else f"{text[:_SHOWN_CHARACTERS]} [and {extra:,} characters]").replace("\n", "\n    ")
