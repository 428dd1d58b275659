"""Writes the table of keys in config.md from the schema. `make docs` runs it, and a test checks that it was run."""

import json
import typing
from pathlib import Path

from pydantic import BaseModel

from treadle import Config
from treadle.config.rollout import FROM_SAMPLING

PAGE = Path(__file__).with_name("config.md")
ITEMS = {tuple: ".N.", dict: ".NAME."}
HEADING = "## Keys\n"


def section_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def rows(section, prefix=""):
    for name, field in section.model_fields.items():
        if (
            prefix.startswith(("teacher.", "scorers.", "critic.")) and name not in section.__annotations__
        ):  # The rest are as in `rollout` or `train`.
            continue
        inner = None if prefix.startswith("data.train.") else section_in(field.annotation)  # Those are as the run's.
        if inner and prefix + name not in ("data.train", "tools", "environment"):
            yield from rows(inner, prefix + name + ITEMS.get(typing.get_origin(field.annotation), "."))
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.default, default=str)}`".replace('"', "")
        if prefix == "eval." and name in FROM_SAMPLING:
            default = f"`sampling.{name}`"
        choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
        listed = ", ".join(f"`{choice}`" for choice in choices)
        limit = "" if not choices else f" One of {listed}." if len(choices) > 1 else f" Only {listed} is supported."
        meaning = " ".join(field.description.split())
        yield f"| `{prefix}{name}` | {default} | {meaning}{limit} |\n"
        if inner:
            yield from rows(inner, f"{prefix}{name}{'.' if name == 'environment' else '.N.'}")


def page():
    prose = PAGE.read_text().partition(HEADING)[0]
    return f"{prose}{HEADING}\n| key | default | meaning |\n|---|---|---|\n{''.join(rows(Config))}"


if __name__ == "__main__":
    PAGE.write_text(page())
