"""What an audit can find, and what to do about each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.chat.messages import text_of
from treadle.records import Prompt

EXAMPLES = 3
_CHARACTERS = 200
_ONE_ANSWER = "Extract one final answer from the reply, and compare all of it with the gold one."

# By kind: what was seen, and what to do.
KINDS = {
    "gold_rejected": (
        "does not pass the gold answer",
        "Normalise both sides alike, or mend those rows. If it needs a form that was not tried, name that with --form.",
    ),
    "format_mismatch": (
        "rejects the gold answer in the form that is asked for",
        "Make the prompt and all the rewards agree on one form.",
    ),
    "accepts_empty": ("passes a reply with no answer", "Score a missing or empty answer as a wrong one."),
    "accepts_echo": ("passes the prompt, echoed", _ONE_ANSWER),
    "accepts_wrong": ("passes another row's answer", "Check that it compares the reply with this row's answer."),
    "accepts_list": ("passes a list of many answers", _ONE_ANSWER),
    "accepts_padding": ("pays for padding", "Do not let length add to this score."),
    "accepts_cut_off": (
        "passes a reply that was cut off before its answer",
        f"{_ONE_ANSWER} `finish_reason` is `length` for such a reply.",
    ),
    "reward_fails": (
        "fails",
        "Such episodes are left out, so the model never learns to avoid them. Return a low score, or set on_failure.",
    ),
    "nondeterministic": (
        "gives one reply different scores",
        "Take the randomness or the state out of it: within a group, noise is learned from as if it were merit.",
    ),
    "constant": (
        "never varies",
        "It can teach nothing. If it waits for a form that was not tried, name that with --form.",
    ),
    "leak": (
        "has prompts that are also trained on",
        "Take them out of one set, or the held-out score measures memory.",
    ),
    "conflicting_answers": (
        "has prompts with two different answers",
        "Keep the right one, or put all that are accepted in one row's list.",
    ),
    "no_signal": (
        "has too few prompts whose samples differ in reward",
        "Only those teach. Try easier or harder prompts, partial credit, more batch.samples or a stage of SFT.",
    ),
    "truncated": ("has many samples that are cut off", "Raise sampling.max_tokens, and sample again."),
}


@dataclass(frozen=True)
class AuditFinding:
    kind: str
    subject: str  # As a sentence starts: "The reward `math`".
    count: int
    of: int  # How many were tried.
    examples: Sequence[dict[str, Any]]

    @classmethod
    def among(cls, tried: int, kind: str, subject: str, cases: Sequence[dict[str, Any]]) -> list["AuditFinding"]:
        """None without any cases."""
        return [cls(kind, subject, len(cases), tried, cases[:EXAMPLES])] if cases else []

    @property
    def message(self) -> str:
        return f"{self.subject} {KINDS[self.kind][0]}: {self.count:,} of {self.of:,}."

    @property
    def advice(self) -> str:
        return KINDS[self.kind][1]

    def as_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("kind", "count", "of", "message", "examples", "advice")}

    def __str__(self) -> str:
        shown = [f"  {key}: {value if key.endswith('row') else repr(value)}" for key, value in self.examples[0].items()]
        return "\n".join([self.message, *shown, f"  {self.advice}"])


def question_of(prompt: Prompt) -> str:
    return next((text_of(it["content"]) for it in reversed(prompt.messages) if it["role"] == "user"), "")


def example(prompt: Prompt, **more: Any) -> dict[str, Any]:
    values = {"prompt": question_of(prompt), **({} if prompt.answer is None else {"answer": prompt.answer}), **more}
    return {"row": f"{prompt.file}:{prompt.line}", **{key: _short(value) for key, value in values.items()}}


def _short(value: Any) -> Any:
    half = _CHARACTERS // 2
    return f"{value[:half]} [...] {value[-half:]}" if isinstance(value, str) and len(value) > _CHARACTERS else value
