"""A file's prompts, and the order that training draws them in."""

import functools
import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.chat.codec import Codec
from treadle.config.schema import DataConfig
from treadle.data.jsonl import read_rows
from treadle.data.layouts import answer_of, has_prompt, response_of, teacher_messages, understand
from treadle.errors import InputError
from treadle.records import Prompt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extras:
    """What else a run reads from each row."""

    teacher_prompt: bool = False
    may_lack_prompt: bool = False  # An agent or an environment can make its own from the row.
    response_ends: frozenset[int] | None = None  # To read responses: the ids that can end one.
    max_tokens: int = 0  # A response may be longer than this only by what its prompt leaves of the room.


def load_prompts(
    file: str, data: DataConfig, codec: Codec, room: int | None, extras: Extras | None = None
) -> list[Prompt]:
    """`room` is what the model's context leaves for a prompt. Longer prompts are reported and left out, never cut."""
    extras = extras or Extras()
    limits = {
        "data.max_prompt_tokens": data.max_prompt_tokens,
        "the model's context less max_tokens": room,
    }
    limit, reason = min(((size, name) for name, size in limits.items() if size), default=(None, ""))
    prompts, too_long = [], {}
    for line, row in read_rows(Path(file)):
        try:
            prompt = _prompt(file, line, row, data, codec, extras)
        except InputError as error:
            raise InputError(f"{file}:{line}: {error}") from None
        needed = max(len(prompt.ids), len(prompt.teacher_ids or ())) + max(len(prompt.response) - extras.max_tokens, 0)
        if limit and len(prompt.ids) > limit:
            too_long[line] = len(prompt.ids)
        elif room and needed > room:
            too_long[line] = needed
        else:
            prompts.append(prompt)
    if too_long:
        report = (
            f"{file}: {len(too_long)} of {len(too_long) + len(prompts)} prompts are over the limit of {limit} tokens "
            f"({reason}), from line {min(too_long)} on. They have {min(too_long.values())} to {max(too_long.values())}"
        )
        if not prompts:
            raise InputError(f"{report}.")
        log.warning(f"{report}, and are left out.")
    if not prompts:
        raise InputError(f"{file}: this file has no rows.")
    return prompts


def _prompt(file: str, line: int, row: dict[str, Any], data: DataConfig, codec: Codec, extras: Extras) -> Prompt:
    if extras.may_lack_prompt and not has_prompt(row, data.columns):
        system = [] if data.system is None else [{"role": "system", "content": data.system}]
        return Prompt((), system, answer_of(row, data.columns), row, file, line)
    messages, answer = understand(row, data.columns, data.system)
    if not (ids := codec.encode(messages)):
        raise InputError("this row renders to no tokens at all. Check the chat template.")
    ends = extras.response_ends
    response = () if ends is None else codec.response(response_of(row, data.columns), ends)
    privileged = teacher_messages(row, messages) if extras.teacher_prompt else None
    return Prompt(ids, messages, answer, row, file, line, response, codec.encode(privileged) if privileged else None)


def fingerprint(prompts: Sequence[Prompt]) -> str:
    """Of the rows and their tokens, in order. How the file was saved, and where, makes no difference."""
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(json.dumps([prompt.ids, prompt.row], sort_keys=True).encode())
    return digest.hexdigest()


class Shuffled:
    """An endless series of draws: each epoch is the prompts in a new order. It has no position to save or lose."""

    def __init__(self, prompts: Sequence[Prompt], seed: int) -> None:
        self._prompts = prompts
        self._seed = seed

    def __call__(self, draw: int) -> Prompt:
        epoch, offset = divmod(draw, len(self._prompts))
        return self._prompts[_order(self._seed, epoch, len(self._prompts))[offset]]


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, size: int) -> NDArray[np.int64]:
    # Only a bit generator's raw stream is promised to be the same in every release of NumPy.
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(size), kind="stable")
