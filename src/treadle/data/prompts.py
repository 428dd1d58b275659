"""A file's prompts, and the order that training draws them in."""

import functools
import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle.chat.codec import Codec
from treadle.config.schema import DataConfig
from treadle.data.jsonl import read_rows
from treadle.data.layouts import understand
from treadle.errors import InputError
from treadle.records import Prompt

log = logging.getLogger(__name__)


def load_prompts(file: str, data: DataConfig, codec: Codec, room: int | None) -> list[Prompt]:
    """`room` is what the model's context leaves for a prompt. Longer prompts are reported and left out, never cut."""
    limits = {
        "data.max_prompt_tokens": data.max_prompt_tokens,
        "the model's context less max_tokens": room,
    }
    limit, reason = min(((size, name) for name, size in limits.items() if size), default=(None, ""))
    prompts, too_long = [], {}
    for line, row in read_rows(Path(file)):
        try:
            messages, answer = understand(row, data.columns, data.system)
            ids = codec.encode(messages)
            if not ids:
                raise InputError("this row renders to no tokens at all. Check the chat template.")
        except InputError as error:
            raise InputError(f"{file}:{line}: {error}") from None
        if limit and len(ids) > limit:
            too_long[line] = len(ids)
        else:
            prompts.append(Prompt(ids, messages, answer, row, file, line))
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
