"""Held-out prompts that are trained on, and prompts with two answers. Case and spacing make no difference to either."""

import contextlib
import hashlib
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from treadle.audit.findings import AuditFinding, example
from treadle.data.images import hashed
from treadle.records import Prompt

_SPACE = re.compile(r"(?<!\d) | (?!\d)")  # All but that which keeps two numbers apart.


def audit_data(
    training: Iterable[Prompt],
    held_out: Mapping[str, Sequence[Prompt]],
    played: Collection[str],
    graded: Collection[str],
) -> list[AuditFinding]:
    """The sources that are `played` make their own prompts of a row. The answers matter of those that are `graded`."""

    def key_of(prompt: Prompt) -> bytes:
        asked = hashed(dict(prompt.row) if prompt.source in played else prompt.messages)
        return hashlib.blake2b(json.dumps(_folded(asked), sort_keys=True).encode(), digest_size=12).digest()

    keys = {name: list(map(key_of, prompts)) for name, prompts in held_out.items()}
    wanted = {key for own in keys.values() for key in own}
    trained: dict[bytes, dict[str, Any]] = {}
    answers = _Answers(graded)
    for prompt in training:
        key = key_of(prompt)
        answers.add(key, prompt)
        if key in wanted:
            trained.setdefault(key, {f"training {name}": it for name, it in example(prompt).items()})
    findings = []
    for name, prompts in held_out.items():
        pairs = list(zip(keys[name], prompts, strict=True))
        leaks = [example(prompt) | trained[key] for key, prompt in pairs if key in trained]
        findings += AuditFinding.among(len(prompts), "leak", f"The held-out set `{name}`", leaks)
        for key, prompt in pairs:
            answers.add(key, prompt)
    conflicts = list(answers.conflicts.values())
    return findings + AuditFinding.among(len(answers.first), "conflicting_answers", "The data", conflicts)


class _Answers:
    def __init__(self, graded: Collection[str]) -> None:
        self._graded = graded
        self.first: dict[tuple[str, bytes], tuple[Any, str, int]] = {}  # The answer and its place.
        self.conflicts: dict[tuple[str, bytes], dict[str, Any]] = {}

    def add(self, key: bytes, prompt: Prompt) -> None:
        if prompt.answer is None or prompt.source not in self._graded:
            return
        answer, file, line = self.first.setdefault((prompt.source, key), (prompt.answer, prompt.file, prompt.line))
        if answer != prompt.answer and not same_answer(answer, prompt.answer):
            other = {"other row": f"{file}:{line}", "other answer": answer}
            self.conflicts.setdefault((prompt.source, key), example(prompt) | other)


def same_answer(first: Any, second: Any) -> bool:
    """Of a list, any one is accepted."""
    ours, theirs = ({*map(_value, it if isinstance(it, list) else [it])} for it in (first, second))
    return bool(ours & theirs)


def _value(answer: Any) -> object:
    text = str(_folded(answer)).rstrip(".")
    above, _, below = text.partition("/")
    with contextlib.suppress(ValueError, ZeroDivisionError):
        if len(text) < 16:  # A float holds that many digits.
            return repr(float(above) / float(below or 1))
    return text


def _folded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _folded(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_folded, value))
    if not isinstance(value, str):
        return value
    return _SPACE.sub("", " ".join(unicodedata.normalize("NFC", value).casefold().split()))
