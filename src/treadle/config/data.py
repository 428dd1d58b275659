"""The keys under `data`."""

import datetime
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from treadle.config.roles import TeacherConfig
from treadle.config.rollout import Code, CodeWithArgs, RewardConfig, numbered
from treadle.config.section import File, KeyProblem, OneOrMany, Section, Text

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


class SourceConfig(Section):
    source: Sources = ()
    """Required in a mixture: this source's rows, as plain `data.train` takes them."""
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """Of its curves and its held-out set. The default is its file's."""
    weight: PositiveFloat = 1
    """Its share of the draws is this, over the sum of the weights."""
    rewards: Annotated[tuple[RewardConfig, ...], OneOrMany] | None = None
    """Its own, in place of the run's."""
    agent: Code | None = None
    """Its own, in place of the run's `agent`, `tools` or `environment`."""
    tools: Annotated[tuple[CodeWithArgs, ...], OneOrMany] = ()
    """The same."""
    environment: CodeWithArgs | None = None
    """The same."""
    teacher: TeacherConfig | None = None
    """Its own, in place of the run's."""
    eval: Sources | None = None
    """Held-out prompts, which are played and graded as its own are."""
    holdout: NonNegativeFloat | None = None
    """Or else some of its rows. With neither, `data.holdout` applies."""
    system: str | None = None
    """In place of `data.system`."""
    columns: Columns | None = None
    """In place of `data.columns`."""

    @model_validator(mode="before")
    @classmethod
    def _bare_source(cls, given: Any) -> Any:
        return given if isinstance(given, Mapping | SourceConfig) else {"source": given}

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if not self.source:
            raise KeyProblem("source", "is missing.")
        if self.eval and self.holdout:
            raise KeyProblem("holdout", "and `eval` are both set, but a source has one held-out set. Keep one.")
        return self

    @property
    def stem(self) -> str:
        """Of its first file, without what picks rows from it."""
        path = PurePath(re.sub(r"(@\[.*\])?(#\d+)?$", "", _many(self.source)[0], count=1))
        parts = (path.name.partition(":")[0].partition(".")[0], path.parent.name, "source")
        return next(filter(None, (re.sub(r"[^\w.-]+", "_", part).strip("_") for part in parts)))


def _shape_of(train: Any) -> str:
    items = train if isinstance(train, list | tuple) else ()
    return "a mixture" if any(isinstance(item, Mapping | SourceConfig) for item in items) else "plain data"


Training = Annotated[
    Annotated[Sources, Tag("plain data")] | Annotated[tuple[SourceConfig, ...], Tag("a mixture")],
    Discriminator(_shape_of),
]


class DataConfig(Section):
    legacy: ClassVar[bool] = False  # See `LegacyData`.

    train: Training | None = None
    """Required to train: a file, a folder or a hub data set, or a list of them. `#N` after one samples N rows."""
    eval: Sources | dict[str, Sources] | None = None
    """Held-out prompts: the same, or `{name: file, ...}` for sets that are scored apart."""
    holdout: NonNegativeFloat = 0
    """Rows of `train` to evaluate on instead: their number or, when below 1, their share."""
    seed: NonNegativeInt = 0
    """Decides which rows `#N` and `holdout` pick."""
    flat_weight: Annotated[float, Field(ge=0.01, le=1)] = 1
    """How often a prompt is drawn, against the others, while its samples last all got the same reward."""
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
        if self.holdout and HOLDOUT in self.eval_sources and not self.mixture:
            raise KeyProblem("holdout", f"makes a set called {HOLDOUT}, and data.eval has one too. Rename that.")
        return self

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        for number, (name, source) in enumerate(self.mixture.items()):
            if source.name not in (None, name):
                raise KeyProblem(f"train.{number}.name", f"is `{source.name}`, as another source's is.")
            if name in self.eval_sources and (source.eval or source.holdout):
                raise KeyProblem(f"eval.{name}", "is also the name of a source's own held-out set. Rename one.")
        return self

    @property
    def mixture(self) -> dict[str, SourceConfig]:
        """By name. Plain data has none."""
        sources = [it for it in self.train if isinstance(it, SourceConfig)] if isinstance(self.train, tuple) else []
        mixture: dict[str, SourceConfig] = {}
        for source in sources:
            reserved = set() if source.name else {it.name for it in sources if it.name}
            mixture[numbered(source.name or source.stem, {*mixture, *reserved})] = source
        return mixture

    def of_source(self, name: str) -> Self:
        """As plain data: one source of the mixture or, for no name, the held-out sets that are of none."""
        mixture, sets = self.mixture, self.eval_sources
        if not name:
            others = {it: files for it, files in sets.items() if it not in mixture}
            return self.model_copy(update={"train": None, "eval": others, "holdout": 0}) if mixture else self
        source = mixture[name]
        files = source.eval or sets.get(name)
        own = {
            key: getattr(source, key) for key in ("holdout", "system", "columns") if getattr(source, key) is not None
        }
        held_out = {"eval": {name: files}, "holdout": 0} if files else {"eval": None}
        return self.model_copy(update={"train": source.source, **own, **held_out})

    @property
    def train_sources(self) -> tuple[str, ...]:
        listed = (self.train,) if isinstance(self.train, str) else self.train or ()
        return tuple(file for it in listed for file in _many(it if isinstance(it, str) else it.source))

    @property
    def eval_sources(self) -> dict[str, tuple[str, ...]]:
        if isinstance(self.eval, dict):
            return {name: _many(sources) for name, sources in self.eval.items()}
        return {"eval": _many(self.eval)} if self.eval else {}

    @property
    def eval_sets(self) -> list[str]:
        if self.mixture:
            return [
                *self.of_source("").eval_sources,
                *(name for name in self.mixture if self.of_source(name).eval_sets),
            ]
        return [*self.eval_sources, *([HOLDOUT] if self.holdout else [])]


class LegacyData(DataConfig):
    """Has rows read and prompts written as version 0.1 did, faults and all, to recognise the data of its runs."""

    legacy = True


def _many(sources: str | tuple[str, ...]) -> tuple[str, ...]:
    return (sources,) if isinstance(sources, str) else sources
