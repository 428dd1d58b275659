"""The arguments that a reward can ask for, and each system's calling convention, which its parameters reveal."""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

from treadle.chat.replies import Completion
from treadle.compat import swift
from treadle.errors import InputError, suggest
from treadle.records import Episode, Prompt, Turn

Values = Mapping[str, Any]

_PLURALS = ("completions", "solution_strs")
_OF_A_BATCH = {*_PLURALS, "prompts", "data_sources", "ground_truths", "extra_infos", "trainer_state", "log_metric"}
_OF_A_BATCH |= {"log_extra", "is_truncated", "response_token_ids", "rollout_infos", "prompt_id", "request_id"}


@dataclass(frozen=True)
class RewardOptions:
    """The settings from a reward's config."""

    args: Mapping[str, Any]
    key: str | None = None
    completions: str = "auto"


@dataclass(frozen=True)
class Signature:
    """What a function must be given, and what it can take. Fixed arguments are in neither."""

    required: frozenset[str]
    accepted: frozenset[str] | None  # None takes everything.
    batch: bool = False  # It is called once for each group.


@dataclass(frozen=True)
class RewardCall:
    samples: list[Values]  # One, or a group's.
    draw: int = 0
    step: int = 0  # How many the weights had been trained for.
    steps: int = 0
    logged: list[dict[str, Any]] = field(default_factory=list)  # For each sample, what the function logs.

    def __post_init__(self) -> None:
        self.logged.extend({} for _ in self.samples)


@dataclass(frozen=True)
class Score:
    value: float | None
    parts: Mapping[str, float] = field(default_factory=dict)  # The other numbers that came with it.


class KeywordStyle:
    """One completion at a time: ours, and verl's."""

    def __init__(self, function: Callable[..., Any], options: RewardOptions) -> None:
        self._function, self._options = function, options
        self._args = {**getattr(function, "keywords", {}), **options.args}  # A column must not replace a partial's.
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._positional = [p for p in named if p.kind == p.POSITIONAL_ONLY]
        names = frozenset(p.name for p in named)
        unknown = set(options.args) - names
        if unknown and not takes_all:
            raise InputError(f"its args name `{min(unknown)}`, which is no parameter. {suggest(min(unknown), names)}")
        required = frozenset(p.name for p in named if p.default is p.empty)
        self.signature = Signature(required - set(self._args), None if takes_all else names - set(self._args))

    def __call__(self, call: RewardCall) -> Any:
        return self._invoke(call.samples[0])

    def _invoke(self, values: Values) -> Any:
        keywords = {**values, **self._args}
        positional = [keywords.pop(p.name, p.default) for p in self._positional]
        return self._function(*positional, **keywords)


class BatchStyle(KeywordStyle):
    """A list for each name: TRL's, ms-swift's and verl's. Columns come as the file has them, even `answer`."""

    def __init__(self, function: Callable[..., Any], options: RewardOptions) -> None:
        super().__init__(function, options)
        self._own = self.signature
        self._first = next(iter(inspect.signature(function).parameters), "completions")
        self._swift = isinstance(function, swift.bases())
        given = _OF_A_BATCH | ({self._first} if self._swift else set())
        self.signature = Signature(self._own.required - given, None, batch=True)

    def __call__(self, call: RewardCall) -> Any:
        samples = [self._sample(values, call.draw, number) for number, values in enumerate(call.samples)]
        lists = {name: [sample.get(name) for sample in samples] for name in {*samples[0], *self.signature.required}}

        def log_extra(name: str, values: Any) -> None:
            for logged, value in zip(call.logged, values, strict=False):
                logged[name] = value

        offered = lists | {
            "trainer_state": SimpleNamespace(global_step=call.step, max_steps=call.steps),
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [value] * len(samples)),
            **({self._first: lists["completions"]} if self._swift else {}),
        }
        return self._invoke(select(offered, self._own))

    def _sample(self, values: Values, draw: int, number: int) -> dict[str, Any]:
        columns = columns_of(values["row"])
        reply = {"role": "assistant", "content": values["completion"]}
        listed = any(
            isinstance(columns.get(key), list) for key in ("prompt", "messages", "conversations", "conversation")
        )
        mode = self._options.completions
        chat = (listed and not self._swift) if mode == "auto" else mode != "text"
        asked = values["messages"][-1]["content"] if values["messages"] else ""
        return {
            **values,
            **columns,
            "prompts": values["messages"] if chat else asked,
            "completions": [reply] if chat else values["completion"],
            "completion_ids": values["completion_ids"],
            "messages": [*values["messages"], reply],
            "is_truncated": values["finish_reason"] == "length",
            "response_token_ids": values["completion_ids"],
            "rollout_infos": values.get("rollout_infos") or {},
            "prompt_id": f"prompt_{draw}",
            "request_id": f"{draw}/{number}",
            **{f"{key}s": values[key] for key in ("data_source", "solution_str", "ground_truth", "extra_info")},
        }


class Status(enum.StrEnum):
    COMPLETED, TRUNCATED, ABORTED = "completed", "truncated", "aborted"


class SlimeStyle:
    """`(args, sample)`, or `(args, samples)` for a group."""

    def __init__(self, function: Callable[..., Any], options: RewardOptions, batch: bool) -> None:
        self._function = function
        self._args = SimpleNamespace(**{"reward_key": options.key, **options.args})
        self.signature = Signature(frozenset(), None, batch)

    def __call__(self, call: RewardCall) -> Any:
        samples = [
            SimpleNamespace(
                prompt=values["prompt"],
                response=values["completion"],
                label=values.get("label", values["answer"]),
                metadata=values.get("metadata") or {},
                tokens=values["prompt_ids"] + values["completion_ids"],
                response_length=len(values["completion_ids"]),
                status={"stop": Status.COMPLETED, "length": Status.TRUNCATED}.get(
                    values["finish_reason"], Status.ABORTED
                ),
                Status=Status,
                group_index=call.draw,
                index=call.draw * len(call.samples) + number,
            )
            for number, values in enumerate(call.samples)
        ]
        return self._function(self._args, samples if self.signature.batch else samples[0])


def style_of(function: Callable[..., Any], options: RewardOptions) -> KeywordStyle | SlimeStyle:
    names = list(inspect.signature(function).parameters)
    if names[:2] in (["args", "sample"], ["args", "samples"]):
        return SlimeStyle(function, options, batch=names[1] == "samples")
    batch = isinstance(function, swift.bases()) or {*_PLURALS, "prompts"} & set(names) or options.completions != "auto"
    return BatchStyle(function, options) if batch else KeywordStyle(function, options)


def select(values: Values, signature: Signature) -> dict[str, Any]:
    """The values that a function takes. A required column that this row lacks is None."""
    wanted = values.keys() if signature.accepted is None else signature.accepted & values.keys()
    return {name: values.get(name) for name in {*wanted, *signature.required}}


class Detokenizer(Protocol):
    def verbatim(self, ids: Sequence[int]) -> str: ...

    def completion(self, turn: Turn, prompt: str, prefill: str) -> Completion: ...


def values_of(prompt: Prompt, episode: Episode, decoder: Detokenizer, max_tokens: int) -> dict[str, Any]:
    """The row's columns, and over them our own names and verl's."""
    from treadle.images import with_placeholders  # Not at the top, where each reward's worker would wait for NumPy.

    last, row = episode.turns[-1], prompt.row
    rendered = decoder.verbatim(last.context)
    completion = decoder.completion(last, rendered, prompt.prefill)
    given = row["reward_model"] if isinstance(row.get("reward_model"), dict) else {}
    return {
        "data_source": Path(prompt.file).stem,
        "solution": prompt.answer,
        **columns_of(row),
        "row": row,
        "messages": list(episode.history) if episode.info else prompt.messages,
        **({"rollout_infos": episode.info} if episode.info else {}),
        "prompt": rendered,
        "prompt_ids": list(with_placeholders(last.context)),
        "completion": completion.text,
        "completion_ids": list(last.ids),
        "reply": completion.reply if episode.answered else "",
        "max_tokens": max_tokens,
        "finish_reason": last.finish_reason,
        "answer": prompt.answer,
        "solution_str": completion.text,
        "ground_truth": given.get("ground_truth", prompt.answer),
        "extra_info": row.get("extra_info") or {},
    }


def columns_of(row: Any) -> dict[str, Any]:
    """A spreadsheet's `Test Code` can also be asked for as `test_code`."""
    return {"_".join(name.lower().split()): value for name, value in row.items()} | dict(row)
