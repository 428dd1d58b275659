"""Rows as a set of prompts, and the order that training draws them in."""

import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from treadle.chat.messages import text_of
from treadle.chat.tokenizer import ChatTokenizer
from treadle.chat.turns import TurnWriter
from treadle.config.data import DataConfig
from treadle.data import layouts
from treadle.data.chats import chats_of
from treadle.data.images import hashed
from treadle.data.layouts import Row
from treadle.data.rows import Rows, as_json, permutation
from treadle.errors import InputError, at_line
from treadle.images import has_images
from treadle.records import Episode, Ids, Prompt, Turn, shared_length
from treadle.system.progress import counted

log = logging.getLogger(__name__)

# A training set of more rows than this has only a sample of them tokenised at the start. Fingerprints depend on both.
LARGE, SAMPLE = 20_000, 2_000
GIVEN = "step.sample"  # In place of a file's name.


@dataclass(frozen=True)
class PromptReader:
    """How a run makes a prompt of a row. One that is too long is left out, and never cut."""

    rows: Rows
    data: DataConfig
    codec: ChatTokenizer
    room: int | None = None  # What the model's context leaves for a prompt.
    max_tokens: int = 0  # A response may be longer than this only by what its prompt leaves of the room.
    teacher_prompt: bool = False
    may_lack_prompt: bool = False  # An agent or an environment can make its own from the row.
    response_ends: frozenset[int] | None = None  # To read responses: the ids that can end one.
    pad_id: int | None = None  # To read pairs whole, for a score head.
    source: str = ""  # In a mixture.

    def all(self, indices: NDArray[np.int64]) -> list[Prompt]:
        return [prompt for _, prompt in self.numbered(indices, lambda prompt: prompt)]

    def numbered(self, indices: NDArray[np.int64], kept: Callable[[Prompt], Prompt]) -> list[tuple[int, Prompt]]:
        """Those that fit, each with its row's index. A file and a line would not do: an array can be all one line."""
        prompts = [kept(self.one(index)) for index in counted(indices.tolist(), "tokenising", len(indices))]
        if too_long := [prompt for prompt in prompts if not self.fits(prompt)]:
            limits = {"data.max_prompt_tokens": self.data.max_prompt_tokens, "data.max_length": self.data.max_length}
            limits["the context less max_tokens" if self.max_tokens else "the model's context"] = self.room
            limit, reason = min((size, name) for name, size in limits.items() if size)
            sizes = [self.needed(prompt) for prompt in too_long]
            report = (
                f"{too_long[0].file}: {len(too_long)} of {len(prompts)} prompts are over the limit of {limit} tokens "
                f"({reason}), from line {too_long[0].line} on. They have {min(sizes)} to {max(sizes)}"
            )
            if len(too_long) == len(prompts):
                raise InputError(f"{report}.")
            log.warning(f"{report}, and are left out.")
        return [(index, prompt) for index, prompt in zip(indices.tolist(), prompts, strict=True) if self.fits(prompt)]

    def one(self, index: int) -> Prompt:
        file, line = self.rows.place(index)
        with at_line(file, line):
            prompt = self._prompt(self.rows.read(index), file, line)
        return replace(prompt, source=self.source, index=self.rows.index_in_file(index))

    def untokenised(self, index: int) -> Prompt:
        """Much quicker, for a row of plain prompts. One id stands in for all."""
        row, (file, line) = self.rows.read(index), self.rows.place(index)
        messages, answer = layouts.understand(row, self.data, file)
        return Prompt((0,), hashed(messages), answer, row, file, line, source=self.source)

    def given(self, row: object, number: int) -> Prompt:
        """From a row that a user's loop supplies. Text stands for a row with just that prompt."""
        with at_line(GIVEN, number):
            if isinstance(row, str):
                row = {self.data.columns.prompt or "prompt": row}
            if not isinstance(row, Mapping | Prompt):
                raise InputError(f"a row is a dict, text or a group's prompt, not {type(row).__name__}.")
            prompt = row if isinstance(row, Prompt) else self._prompt(as_json(dict(row)), GIVEN, number)
            if not self.fits(prompt):
                raise InputError(
                    f"this prompt of {len(prompt.ids)} tokens is over data.max_prompt_tokens, "
                    "or the context less sampling.max_tokens."
                )
        return prompt

    def needed(self, prompt: Prompt) -> int:
        asked = max(len(prompt.ids), len(prompt.teacher_ids or ())) + max(len(prompt.response) - self.max_tokens, 0)
        return max(asked, _length(prompt) - self.max_tokens)

    def fits(self, prompt: Prompt) -> bool:
        data = self.data
        sizes = (len(prompt.ids), data.max_prompt_tokens), (_length(prompt), data.max_length)
        return not any(limit and size > limit for size, limit in (*sizes, (self.needed(prompt), self.room)))

    def _prompt(self, row: Row, file: str, line: int) -> Prompt:
        data, codec = self.data, self.codec
        if data.layout != "prompts":
            return self._with_episodes(row, file, line)
        if self.may_lack_prompt and not layouts.prompt_column(row, data.columns):
            system = [] if data.system is None else [{"role": "system", "content": data.system}]
            return Prompt((), system, layouts.answer_of(row, data.columns), row, file, line)
        messages, answer = layouts.understand(row, data, file)
        arguments = layouts.template_arguments(row)
        if not (ids := codec.encode(messages, *arguments)):
            raise InputError("this row renders to no tokens at all. Check the chat template.")
        ends = self.response_ends
        response = () if ends is None else codec.response(layouts.response_of(row, data), ends)
        privileged = layouts.teacher_messages(row, messages, file) if self.teacher_prompt else None
        teacher_ids = codec.encode(privileged, *arguments) if privileged else None
        return Prompt(ids, messages, answer, row, file, line, response, teacher_ids)

    def _with_episodes(self, row: Row, file: str, line: int) -> Prompt:
        """Its prompt is that of the first chat's last turn, which an evaluation may sample."""
        chats = chats_of(row, self.data, file)
        writer = TurnWriter(self.codec, self.response_ends or frozenset(), *layouts.template_arguments(row))
        if self.pad_id is None:
            turns = [tuple(writer.turn(it.messages[:at], it.messages[at]) for at in it.trained) for it in chats]
        else:
            turns = _scored_at_the_end([writer.transcript(chat.messages) for chat in chats], self.pad_id)
        *messages, reply = chats[0].messages[: chats[0].trained[-1] + 1]
        answer = layouts.answer_of(row, self.data.columns, text_of(reply["content"]))
        return Prompt(turns[0][-1].context, messages, answer, row, file, line, episodes=tuple(map(Episode, turns)))


def _scored_at_the_end(transcripts: Sequence[Ids], pad_id: int) -> list[tuple[Turn, ...]]:
    """Each one's last id is padding, so that its last value is the one that a sequence classifier gives."""
    trimmed = [ids[: 1 + max(at for at, token in enumerate(ids) if token != pad_id)] for ids in transcripts]
    shared = max(shared_length(trimmed[0], trimmed[-1]), 1)
    return [(Turn(ids[:shared], (*ids[shared:], pad_id), (), (), "stop"),) for ids in trimmed]


def _length(prompt: Prompt) -> int:
    """Of the longest of the row's own turns."""
    return max((len(turn.context) + len(turn.ids) for it in prompt.episodes for turn in it.turns), default=0)


def split(rows: Rows, data: DataConfig, key: str = "data.holdout") -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The rows to train on, and those of `data.holdout`."""
    size = len(rows.chosen)
    count = round(data.holdout) if data.holdout >= 1 else max(round(data.holdout * size), data.holdout > 0)
    if count >= size:
        raise InputError(f"{key} is {data.holdout:g}, which leaves none of the {size} rows to train on.")
    held = np.sort(permutation(size, data.seed, 0, 2)[:count]) if count else np.zeros(0, np.int64)
    return np.delete(rows.chosen, held), rows.chosen[held]


class TrainingSet:
    """A prompt that is also `held_out` is left out. Those in `checked` are light, and are read whole when drawn."""

    def __init__(self, reader: PromptReader, indices: NDArray[np.int64], held_out: Sequence[Prompt] = ()) -> None:
        self.reader, self._indices = reader, indices
        self._held_out = set(map(_identity, held_out))
        self._large = len(indices) > LARGE
        self._skipped = 0
        sample = indices[np.arange(SAMPLE) * len(indices) // SAMPLE] if self._large else indices
        read = reader.numbered(sample, _light)
        kept = [(index, prompt) for index, prompt in read if _identity(prompt) not in self._held_out]
        self.checked = [prompt for _, prompt in kept]
        self._checked_rows = [index for index, _ in kept]
        if not self.checked:
            raise InputError("data.holdout leaves nothing to train on, since every prompt has a copy that is held out.")
        if copies := len(read) - len(self.checked):
            log.warning(f"{copies} of {len(read)} training prompts are copies of held-out ones, and are left out.")
        if copies := len(self.checked) - len(set(map(_identity, self.checked))):
            log.warning(f"{copies} of {len(self.checked)} training prompts are copies of others. Each is drawn apart.")
        self.longest = max(map(reader.needed, self.checked))
        if self._large:  # A token takes at least a byte of its row, or else comes from the template.
            exact = reader.response_ends is None and not reader.teacher_prompt
            # A row's bytes say nothing of its images' tokens.
            more = self.longest if any(has_images(it.ids) for it in self.checked) else reader.rows.widest
            bounds = (self.longest + more, reader.room, exact and reader.data.max_prompt_tokens)
            self.longest = min(filter(None, bounds))

    def __len__(self) -> int:
        return len(self._indices) if self._large else len(self.checked)

    def get(self, at: int) -> Prompt | None:
        """None for a row of a large set that turns out to be of no use."""
        if not self._large:
            return self.whole(at)
        try:
            prompt = self.reader.one(int(self._indices[at]))
            if not self.reader.fits(prompt) or self.reader.needed(prompt) > self.longest:
                raise InputError(f"{prompt.file}:{prompt.line}: this prompt of {len(prompt.ids)} tokens is too long.")
        except InputError as error:
            self._skipped += 1
            if self._skipped.bit_count() == 1:
                log.warning(f"{error} It is left out, which makes {self._skipped} so far.", extra={"event": "data"})
            return None
        return None if _identity(prompt) in self._held_out else prompt

    def untokenised(self) -> Iterator[Prompt]:
        """Every prompt, also of a large set. There, one that cannot be read is passed over, as it is when drawn."""
        if not self._large:
            yield from self.checked
            return
        reader = self.reader
        plain = reader.data.layout == "prompts" and not reader.may_lack_prompt
        for index in counted(map(int, self._indices), "checking", len(self._indices)):
            with contextlib.suppress(InputError):
                prompt = reader.untokenised(index) if plain else reader.one(index)
                if _identity(prompt) not in self._held_out:
                    yield prompt

    def whole(self, at: int) -> Prompt:
        """The prompt at that place in `checked`."""
        checked = self.checked[at]
        if not (checked.episodes or has_images(checked.ids + (checked.teacher_ids or ()))):
            return checked
        prompt = self.reader.one(self._checked_rows[at])
        if prompt.ids != checked.ids:
            raise InputError(f"{prompt.file}:{prompt.line}: this row's image has changed since the run began.")
        return prompt

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the rows and their tokens, in order. How the file was saved, and where, makes no difference."""
        return self._digest([it.ids, it.row, *(own.turns[0].ids for own in it.episodes)] for it in self.checked)

    @functools.cached_property
    def rows_fingerprint(self) -> str:
        """The same without the tokens, which tells edited rows from other prompts of the same rows."""
        return self._digest(prompt.row for prompt in self.checked)

    def _digest(self, values: Iterable[object]) -> str:
        digest = hashlib.sha256(self.reader.rows.digest + self._indices.astype("<i8").tobytes() if self._large else b"")
        for value in values:
            digest.update(json.dumps(value, sort_keys=True).encode())
        return digest.hexdigest()


def _light(prompt: Prompt) -> Prompt:
    """Of each episode it keeps the longest turn, and of each image the hash, which tells it apart from the others."""
    longest = (max(it.turns, key=lambda turn: len(turn.context) + len(turn.ids)) for it in prompt.episodes)
    turns = (replace(turn, context=tuple(map(int, turn.context)), ids=tuple(map(int, turn.ids))) for turn in longest)
    prompt = replace(prompt, episodes=tuple(Episode((turn,)) for turn in turns))
    if not has_images(prompt.ids + (prompt.teacher_ids or ())):
        return prompt
    ids, teacher_ids = (tuple(map(int, it or ())) for it in (prompt.ids, prompt.teacher_ids))
    return replace(prompt, ids=ids, teacher_ids=teacher_ids, messages=hashed(prompt.messages), row=hashed(prompt.row))


def _identity(prompt: Prompt) -> str:
    """An environment's rows may all have one placeholder for a prompt, so without an answer the whole row counts."""
    prompt = _light(prompt)
    return repr(prompt.messages if prompt.ids and prompt.answer is not None else prompt.row)
