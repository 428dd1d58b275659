"""The config's JSON Schema, with the shorthands that a YAML file may use."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from treadle.config.schema import Config

_BY_NAME = ("RewardConfig", "AlgorithmConfig", "TeacherConfig")  # A string can stand for each of these sections.


class _AsWritten(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # A file cannot hold a function.

    def tuple_schema(self, schema: Any) -> JsonSchemaValue:
        many = super().tuple_schema(schema)
        return {"anyOf": [many, many["items"]]} if "items" in many else many

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        # To a reader of YAML 1.1, `1e-6` is a string.
        return {"anyOf": [super().float_schema(schema), {"type": "string", "pattern": r"^[\d.]+[eE][-+]?\d+$"}]}


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema(schema_generator=_AsWritten)
    for name in _BY_NAME:
        schema["$defs"][name]["type"] = ["object", "string"]
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": "Treadle config"}
