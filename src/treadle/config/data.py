"""The keys under `data`."""

import datetime
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from treadle.config.section import File, KeyProblem, Section, Text

Sources = File | Annotated[tuple[File, ...], Field(min_length=1)]
HOLDOUT = "holdout"  # The name of the set that `data.holdout` makes.


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("should be an encoding that Python knows, such as cp1251, gbk or shift_jis") from None
    return name


class Columns(Section):
    prompt: Text | None = None
    """The column that holds the prompt, as text or messages. A dotted name reaches into an object."""
    answer: Text | None = None
    """The column that holds the gold answer."""
    response: Text | None = None
    """The column that holds a whole response, for `sft` and for distillation's off-policy steps."""
    chosen: Text | None = None
    """The column that holds the better of a pair."""
    rejected: Text | None = None
    """The column that holds the worse."""


class DataConfig(Section):
    legacy: ClassVar[bool] = False  # See `LegacyData`.

    train: Sources | None = None
    """Required to train: a file, a folder or a hub data set, or a list of them. `#N` after one samples N rows."""
    eval: Sources | dict[str, Sources] | None = None
    """Held-out prompts: the same, or `{name: file, ...}` for sets that are scored apart."""
    holdout: NonNegativeFloat = 0
    """Rows of `train` to evaluate on instead: their number or, when below 1, their share."""
    seed: NonNegativeInt = 0
    """Decides which rows `#N` and `holdout` pick."""
    system: str | None = None
    """A system prompt, for rows that have none."""
    prefill: bool = False
    """Whether the model goes on with a prompt's final assistant message. Otherwise that is taken off the prompt."""
    control_tokens: bool = False
    """Whether text such as `<|im_end|>` in a message becomes that control token. Otherwise it stays text."""
    layout: Literal["prompts", "chats", "pairs"] = "prompts"
    """What a row holds. `sft` sets `chats`, and `dpo` and `reward_model` set `pairs`."""
    columns: Columns = Columns()
    encoding: Annotated[Text, AfterValidator(_known_encoding)] | None = None
    """Of files that are not Unicode, such as `gbk`."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark of the answers in a table. `auto` is the comma where semicolons part the cells."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are counted and left out, as are those that leave no room for `max_tokens` in the context."""
    max_length: PositiveInt | None = None
    """Chats and pairs of more tokens are counted and left out, as are those that exceed the context."""
    template: dict[str, Any] = {}
    """Arguments of the chat template, such as `enable_thinking`. `chat_template` names a file that replaces it."""
    image: dict[str, Any] = {}
    """Settings of the model's image processor, such as `max_pixels` or `do_image_splitting`."""
    date: datetime.date = datetime.date(2026, 1, 1)
    """What a chat template is told when it asks for today's date."""

    @model_validator(mode="after")
    def _one_holdout(self) -> Self:
        if self.holdout and HOLDOUT in self.eval_sources:
            raise KeyProblem("holdout", f"makes a set called {HOLDOUT}, and data.eval has one too. Rename that.")
        return self

    @property
    def train_sources(self) -> tuple[str, ...]:
        return _many(self.train or ())

    @property
    def eval_sources(self) -> dict[str, tuple[str, ...]]:
        if isinstance(self.eval, dict):
            return {name: _many(sources) for name, sources in self.eval.items()}
        return {"eval": _many(self.eval)} if self.eval else {}

    @property
    def eval_sets(self) -> list[str]:
        return [*self.eval_sources, *([HOLDOUT] if self.holdout else [])]


class LegacyData(DataConfig):
    """Has rows read and prompts written as version 0.1 did, faults and all, to recognise the data of its runs."""

    legacy = True


def _many(sources: str | tuple[str, ...]) -> tuple[str, ...]:
    return (sources,) if isinstance(sources, str) else sources
