"""What must pass a reward and what must not, and whether it does.

A reward's scale is its own, so each score is compared with the gold answer's on the same row, in the form that this
reward likes best. Only a reward that checks answers has to tell them apart.
"""

import logging
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.audit import forms
from treadle.audit.findings import AuditFinding
from treadle.audit.forms import SLOT, filled
from treadle.audit.probes import Probe, Prober, RewardHangs
from treadle.audit.replies import Gold, ReplyWriter, Row, column_answer, first_answer, spread, whole_answer
from treadle.records import Prompt
from treadle.rewards.styles import columns_of

log = logging.getLogger(__name__)


SEARCHED_ROWS = 3  # Every form is tried on these.
GOLD_FACTOR = 20  # The gold answer alone is tried on this many times the rows.
NEARLY = 0.9  # Of the way from the lowest score to the gold answer's. A reply that gets this far has passed.
BY_CHANCE = 0.15  # An echo or a guess may be right on this share of the rows, and on two in any case.

_ANSWERS = {"answer", "solution", "ground_truth", "label"}
_OF_THE_TEXT = {"completion", "reply", "solution_str", "completion_ids", "finish_reason", "max_tokens"}
_OF_FORM = re.compile(r"format|length|(?<![a-z])(len|tags?)(?![a-z])|brev|short|concis|style|repet|think|xml", re.I)
# By probe: the finding if it passes, and whether it can be right by chance.
_MUST_FAIL = {
    "empty": ("accepts_empty", False),
    "wrong": ("accepts_wrong", True),
    "echo": ("accepts_echo", True),
    "list": ("accepts_list", True),
    "padding": ("accepts_padding", False),
    "cut": ("accepts_cut_off", True),
}


@dataclass(frozen=True)
class ProbeOptions:
    rows: int
    max_tokens: int
    forms: Sequence[str] = ()  # The user's own.


def audit_rewards(probers: Sequence[Prober], prompts: Sequence[Prompt], options: ProbeOptions) -> list[AuditFinding]:
    """Of rewards that grade the same prompts. Two that no one reply can satisfy are a finding too."""
    audits = [RewardAudit(prober, prompts, options) for prober in probers]
    findings = [finding for audit in audits for finding in audit.run()]
    sound = [audit for audit in audits if audit.form is not None and audit.prober.reward.weight]
    for checker in (audit for audit in sound if audit.checks):
        for other in (audit for audit in sound if not audit.checks):
            findings += checker.against(other)
    return findings


class RewardAudit:
    def __init__(self, prober: Prober, prompts: Sequence[Prompt], options: ProbeOptions) -> None:
        self.prober, self._options = prober, options
        self._subject = f"The reward `{prober.label}`"
        self._remote = bool(prober.reward.learned) or "://" in prober.reward.reference
        signature = prober.signature
        self._takes = signature.required | (signature.accepted or frozenset()) if signature else frozenset()
        self._reads_rows = not signature or signature.accepted is None or bool(signature.accepted - _OF_THE_TEXT)
        self._writer = ReplyWriter(prompts, first_answer, options.max_tokens)
        self._by_form: dict[str, list[float | None]] = {}  # The gold answer's scores, on the rows that are searched.
        self.form: str | None = None  # The one that it likes best. None if its scores cannot be trusted.
        self._lowest = self._middle = 0.0  # Of its scores. A gold answer passes from the middle up.
        self.checks = False  # Whether it is meant to tell a right answer from a wrong one.

    def run(self) -> list[AuditFinding]:
        try:
            findings = self._findings()
        except RewardHangs:
            findings, self.form = [], None
        rows = {id(it.prompt): it for it in self.prober.seen}
        failed = {id(it.prompt): it for it in reversed(self.prober.seen) if it.failure}
        return self._found("reward_fails", len(rows), [it.example() for it in reversed(failed.values())]) + findings

    def against(self, other: "RewardAudit") -> list[AuditFinding]:
        """`other` has no eye for answers. If it passes or fails each form, some reply must satisfy both."""
        prompt = self._writer.prompts[0]
        gold, theirs = self._writer.gold(prompt), {form: scores[0] for form, scores in other._by_form.items()}
        levels = {it.score for it in other.prober.seen if it.score is not None}
        liked = [form for form, score in theirs.items() if len(levels) == 2 and score == max(levels)]
        if not (liked and gold and self.form and self._passes(self._by_form[self.form][0])):
            return []
        tried = [*liked, *(it for form in liked[:8] for it in forms.combined(form, self.form))]
        replies = [filled(form, gold) for form in dict.fromkeys(tried)]
        try:
            pairs = list(zip(self.prober.scores(prompt, replies), other.prober.scores(prompt, replies), strict=True))
        except RewardHangs:
            return []
        if any(self._passes(ours) and score == max(levels) for ours, score in pairs):
            return []
        case = Probe(prompt, replies[0], score=pairs[0][0]).example(**{"asked for by": other.prober.label})
        return self._found("format_mismatch", 1, [case])

    def _findings(self) -> list[AuditFinding]:
        form = self._choose_gold_and_form()
        rows = self.prober(self._writer.rows(form, self._options.rows))
        if unsteady := self._unsteady(rows):
            return unsteady
        if not (scores := {it.score for it in self.prober.seen if it.score is not None}):
            return [] if any(it.failure for it in self.prober.seen) else self._constant(rows, None)
        has_gold = "gold" in rows[0]
        if len(scores) == 1:
            return self._constant(rows, scores.pop())
        self.form = form
        named = bool(self._takes & _ANSWERS) and not (self._remote or _OF_FORM.search(self.prober.label))
        tells_apart = has_gold and self._tells_apart(rows)
        self.checks = self._reads_rows and (tells_apart or (named and has_gold) or self.prober.reward.name == "code")
        if not (self.checks and self.prober.reward.weight):
            return []
        if not has_gold:
            return self._accepted(rows)
        known = [
            score for row in rows for name in ("gold", "wrong", "empty") if (score := _score(row, name)) is not None
        ]
        self._lowest, self._middle = min(known, default=0), (min(known, default=0) + max(known, default=0)) / 2
        rejected = self._rejected(form, rows)
        return rejected + self._mismatched(rows) + self._accepted(rows)

    def _passes(self, score: float | None) -> bool:
        return score is not None and score >= self._middle

    def _choose_gold_and_form(self) -> str:
        """A list may be the answer itself, and a reward may take the answer from a column of its own choice."""
        everything = self._writer
        choices: list[Gold] = [first_answer, whole_answer]
        if not (self._takes & _ANSWERS or self.prober.reward.name == "code"):
            columns = self._takes & columns_of(everything.prompts[0].row).keys() - {"prompt", "messages"}
            choices += map(column_answer, sorted(columns))
        writers = [writer for writer in map(everything.with_gold, choices) if writer.prompts]
        usual = writers[0] if writers and writers[0].gold is first_answer else replace(everything, gold=lambda _: None)
        for writer in writers if writers != [usual] else ():
            self._writer = writer
            form = self._search()
            rows = self._writer.rows(form, 4 * SEARCHED_ROWS)
            if self._tells_apart(self.prober([_only(row, "gold", "wrong") for row in rows])):
                return form
        self._writer = usual
        return self._search()

    def _search(self) -> str:
        prompts = spread(self._writer.prompts, SEARCHED_ROWS)
        self.prober.scores(
            prompts[0], [self._writer.gold(prompts[0]) or "1"]
        )  # One that always hangs does so only once.
        asked = filter(None, map(forms.asked_by, prompts))
        tried = dict.fromkeys([*self._options.forms, *asked, *forms.COMMON, *forms.named_by(self.prober.reward)])
        rows = self.prober(
            [{form: Probe(it, filled(form, self._writer.gold(it) or "1")) for form in tried} for it in prompts]
        )
        self._by_form = {form: [row[form].score for row in rows] for form in tried}

        def merit(form: str) -> tuple[bool, int, float]:
            scores = [score for score in self._by_form[form] if score is not None]
            return SLOT in form, len(scores), statistics.fmean(scores or [0])

        return max(tried, key=merit)

    def _tells_apart(self, rows: Sequence[Row]) -> bool:
        """Whether the very same reply does better on its own row, which no reward for length or form would see."""
        pairs = [(row, self._writer.others(row["gold"].prompt, at)[0]) for at, row in enumerate(rows) if "wrong" in row]
        wins = [(row, other) for row, other in pairs if _above(row["gold"].score, row["wrong"].score)]
        losses = sum(_above(row["wrong"].score, row["gold"].score) for row, _ in pairs)
        if not (wins and self._reads_rows) or len(wins) < max(len(pairs) / 4, 4 * losses):
            return False
        moved = self.prober([{"moved": Probe(other, row["gold"].reply)} for row, other in wins])
        falls = sum(_above(row["gold"].score, it["moved"].score) for (row, _), it in zip(wins, moved, strict=True))
        return falls > len(wins) / 2

    def _unsteady(self, rows: Sequence[Row]) -> list[AuditFinding]:
        rows = rows[:4] if self._remote else rows
        cases = []
        for row, again in zip(rows, self.prober(rows[::-1])[::-1], strict=True):
            pairs = ((row[name], again[name].score) for name in row if not (row[name].failure or again[name].failure))
            differing = (it.example(again=to) for it, to in pairs if _above(it.score, to) or _above(to, it.score))
            cases += list(differing)[:1]
        return self._found("nondeterministic", len(rows), cases)

    def _constant(self, rows: Sequence[Row], score: float | None) -> list[AuditFinding]:
        """A reward that never passed anything may only be waiting for what no probe could guess."""
        never, has_gold = score is None or score <= 0, "gold" in rows[0]
        if never and ((self._reads_rows and not has_gold) or self.prober.reward.name == "regex"):
            log.warning(f"{self._subject} passed nothing, and no reply is known that should. --sample tries real ones.")
            return []
        kind = "gold_rejected" if never and has_gold and self._takes & _ANSWERS and not self._remote else "constant"
        return self._found(kind, len(rows), [row.get("gold", row["padding"]).example() for row in rows])

    def _rejected(self, form: str, rows: Sequence[Row]) -> list[AuditFinding]:
        """Another form may suit a row's answer, so those that did as well in the search get their turn."""
        probes = [row["gold"] for row in rows]
        if not self._remote:
            more = spread(self._writer.prompts, GOLD_FACTOR * self._options.rows)
            probes = [
                row[""]
                for row in self.prober([{"": Probe(it, filled(form, self._writer.gold(it) or ""))} for it in more])
            ]
        failed = [it for it in probes if it.score is not None and not self._passes(it.score)]
        spare = [other for other, scores in self._by_form.items() if any(map(self._passes, scores))][:8]
        cases = []
        for probe in failed:
            tried = [*spare, forms.asked_by(probe.prompt) or SLOT]
            replies = [filled(other, self._writer.gold(probe.prompt) or "") for other in tried]
            if not any(map(self._passes, self.prober.scores(probe.prompt, replies))):
                cases.append(probe.example())
        return self._found("gold_rejected", len(probes), cases)

    def _mismatched(self, rows: Sequence[Row]) -> list[AuditFinding]:
        asked = [row for row in rows if "asked" in row and self._passes(row["gold"].score)]
        failed = [row for row in asked if not any(self._passes(row[it].score) for it in ("asked", "asked thought"))]
        cases = [row["asked"].example(**{"asked for by": "the prompt", "passes": row["gold"].reply}) for row in failed]
        return self._found("format_mismatch", len(asked), cases)

    def _accepted(self, rows: Sequence[Row]) -> list[AuditFinding]:
        """Without a gold answer, only `code` gets here, whose full score is 1."""
        rows = [row for row in rows if "gold" not in row or self._passes(row["gold"].score)]
        findings = []
        for name, (kind, by_chance) in _MUST_FAIL.items():
            cases = []
            for row in rows:
                gold = row["gold"].score or 0 if "gold" in row else 1
                bar = gold if name == "wrong" else self._lowest + NEARLY * (gold - self._lowest)
                own = (it for key, it in row.items() if key.split()[0] == name and it.score is not None)
                passed = [it for it in own if not _above(bar, it.score)]
                if name == "padding" and "gold" in row and _gains_by_padding(row, 0.01 * (gold - self._lowest)):
                    passed.append(row["padded more"])
                cases += [it.example(**({"gold's score": gold} if "gold" in row else {})) for it in passed[:1]]
            if not by_chance or len(cases) >= max(BY_CHANCE * len(rows), min(3, len(rows))):
                findings += self._found(kind, len(rows), cases)
        return findings

    def _found(self, kind: str, tried: int, cases: Sequence[dict[str, Any]]) -> list[AuditFinding]:
        return AuditFinding.among(tried, kind, self._subject, cases)


def _gains_by_padding(row: Row, margin: float) -> bool:
    longest = row["padded more"].score
    return longest is not None and all(_above(longest - margin, row[name].score) for name in ("gold", "padded"))


def _above(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and first > second + 1e-9


def _score(row: Row, name: str) -> float | None:
    return row[name].score if name in row else None


def _only(row: Row, *names: str) -> Row:
    return {name: row[name] for name in names if name in row}
