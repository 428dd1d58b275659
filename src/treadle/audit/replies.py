"""The replies that a reward is tried on: a row's gold answer, and what a model might write in its place."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from treadle.audit import forms
from treadle.audit.data import same_answer
from treadle.audit.findings import question_of
from treadle.audit.forms import SLOT, THOUGHT, filled
from treadle.audit.probes import Probe
from treadle.records import Prompt
from treadle.rewards.styles import columns_of
from treadle.rewards.text import golds

T = TypeVar("T")
Row = dict[str, Probe]  # By name.
Gold = Callable[[Prompt], str | None]  # The right answer as text, if the row has one.

_FILLER = "and so it goes on "
_ASSORTED = 'WAIT!!! Sorry, I cannot?\n\n1. Step 1: **é 答案** 🙂\n- {"a": [3.5]}\n\n```\nx = 2\n```'


def spread(items: Sequence[T], count: int) -> list[T]:
    return list(items) if len(items) <= count else [items[at * len(items) // count] for at in range(count)]


def first_answer(prompt: Prompt) -> str | None:
    return None if isinstance(prompt.answer, dict) else next(iter(golds(prompt.answer)), "").strip() or None


def whole_answer(prompt: Prompt) -> str | None:
    return json.dumps(prompt.answer) if isinstance(prompt.answer, list | dict) else None


def column_answer(name: str) -> Gold:
    def gold(prompt: Prompt) -> str | None:
        value = columns_of(prompt.row).get(name)
        return str(value).strip() or None if isinstance(value, str | int | float) else None

    return gold


@dataclass(frozen=True)
class ReplyWriter:
    prompts: Sequence[Prompt]
    gold: Gold
    max_tokens: int

    def with_gold(self, gold: Gold) -> Self:
        return replace(self, prompts=list(filter(gold, self.prompts)), gold=gold)

    def rows(self, form: str, count: int) -> list[Row]:
        return [self._probes(prompt, form, at) for at, prompt in enumerate(spread(self.prompts, count))]

    def _probes(self, prompt: Prompt, form: str, number: int) -> Row:
        """The words of a name after its first tell its variants apart."""
        gold, others = self.gold(prompt), self.others(prompt, number)
        filler = _FILLER * (min(max(self.max_tokens, 300), 4000) // len(_FILLER.split()))
        replies = {"empty": "", "empty form": filled(form, ""), "assorted": _ASSORTED}
        for name, text in {"echo": question_of(prompt), "padding": filler}.items():
            replies |= {name: text, f"{name} form": filled(form, text)}
        cut = {"padding cut": filler}
        if gold:
            reply = filled(form, gold)
            replies |= {"gold": reply, "padded": f"{_FILLER}\n{reply}", "padded more": f"{filler}\n{reply}"}
            if asked := forms.asked_by(prompt):
                replies |= {"asked": filled(asked, gold), "asked thought": THOUGHT + filled(asked, gold)}
            if len(word := gold.split()[0]) > 1 and word.isalnum():
                cut["cut inside"] = form.partition(SLOT)[0] + word[: len(word) // 2]
        if gold and others:
            texts = [self.gold(other) or "" for other in others]
            many = [texts[0], *texts[2:], gold, texts[-1 if len(texts) < 2 else 1]]  # The gold one is at neither end.
            replies |= {"wrong": filled(form, texts[0]), "list": filled(form, ", ".join(many))}
            replies["list forms"] = "\n".join(filled(form, text) for text in many)
            cut["cut"] = f"Perhaps {many[0]}, or {gold}, but then again {many[-1]} would fit if we were to"
        probes = {name: Probe(prompt, text) for name, text in replies.items()}
        return probes | {name: Probe(prompt, text, cut_off=True) for name, text in cut.items()}

    def others(self, prompt: Prompt, number: int) -> list[Prompt]:
        """A few rows whose answers differ from its own, and from each other."""
        found: list[Prompt] = []
        candidates = spread(self.prompts, 200) if self.gold(prompt) else []
        start = (7 * number + 1) % max(len(candidates), 1)
        for other in (*candidates[start:], *candidates[:start]):
            values = (it.answer if self.gold is first_answer else self.gold(it) for it in (prompt, *found))
            if len(found) < 5 and not any(same_answer(value, self.gold(other)) for value in values):
                found.append(other)
        return found
