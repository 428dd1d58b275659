"""A config written out: as JSON, as YAML, as its differences from another, and as a JSON Schema."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from treadle.config.checks import Config, InferenceConfig
from treadle.config.learned import FREE_ARGS, LEARNED
from treadle.config.rollout import FROM_SAMPLING

# Where a run is placed, how long it goes on, and how it is watched. The training data is compared by its content.
_FREE = re.compile(
    r"(output_dir|trust_remote_code|steps|epochs|colocate|runtime|ray|sync|checkpoint|export|recovery|guard|eval|log|gateway"
    r"|data\.(eval|encoding|decimal)|data\.train(?!\.)|data\.train\.\d+\.(source|name|eval)"
    r"|(data\.train\.\d+\.)?rewards\.\d+\.(label|timeout|workers)"
    r"|train\.(?!lora|vision|quantize)\w+|rollout\.(?!staleness)\w+"
    r"|critic\.(?!model|revision|optimizer|warmup|lora|vision|quantize)\w+"
    r"|((data\.train\.\d+\.)?teacher|scorers\.\w+)\.(?!model|revision|top_k)\w+|episode\.(seconds|concurrency|workers))(\..*)?"
)


def resolved(config: Config) -> dict[str, Any]:
    """As plain JSON, with every default filled in."""
    return config.model_copy(update={"eval": config.evaluation}).model_dump(mode="json", fallback=_text)


def as_yaml(config: Config) -> str:
    return yaml.safe_dump(resolved(config), sort_keys=False, allow_unicode=True)


def changes(before: Config, now: Config) -> list[str]:
    old, new = (dict(_leaves(resolved(config), "")) for config in (before, now))
    return [
        f"{key} was {old.get(key, 'not set')} and is {new.get(key, 'not set')}"
        for key in old | new
        if old.get(key, "null") != new.get(key, "null") and not _FREE.fullmatch(key)
    ]


def settings_of(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config by dotted keys, with the defaults of those that are newer than it."""
    with contextlib.suppress(ValueError):
        stored = resolved(InferenceConfig.model_validate(stored))
    return {key: json.loads(value) for key, value in _leaves(json.loads(json.dumps(stored, default=str)), "")}


def _text(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))  # An address differs in every process.


def _leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
    of_sections = re.fullmatch(r"(data\.train\.\d+\.)?rewards|data\.train", key) and isinstance(value, list)
    if re.search(r"rewards\.\d+$", key) and isinstance(value, dict) and value.get("name") in tuple(LEARNED):
        value = value | {"args": {name: it for name, it in value["args"].items() if name not in FREE_ARGS}}
    if isinstance(value, dict) or (of_sections and all(isinstance(item, dict) for item in value)):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, f"{key}.{name}".lstrip("."))
    else:
        yield key, json.dumps(value)


_BY_NAME = ("RewardConfig", "AlgorithmConfig", "TeacherConfig", "ScorerConfig", "SourceConfig")  # Or a string.


class _AsWritten(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # A file cannot hold a function.

    def tuple_schema(self, schema: Any) -> JsonSchemaValue:
        many = super().tuple_schema(schema)
        return {"anyOf": [many, many["items"]]} if "items" in many else many

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}  # A list of files would match both.

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        # To a reader of YAML 1.1, `1e-6` is a string.
        return {"anyOf": [super().float_schema(schema), {"type": "string", "pattern": r"^[\d.]+[eE][-+]?\d+$"}]}


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema(schema_generator=_AsWritten)
    for name in _BY_NAME:
        schema["$defs"][name]["type"] = ["object", "string"]
    for key in FROM_SAMPLING:
        del schema["$defs"]["EvalConfig"]["properties"][key]["default"], schema["properties"]["eval"]["default"][key]
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": "Treadle config"}
