"""The files of a trained model other than its weights, made to write prompts as the run did."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.system.files import read_text

HAS_TEMPLATE = "template_saved"  # Among a run's facts. Version 0.1 saved the base model's template.
_TEMPLATE = "chat_template.jinja"


def with_template(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, bytes]:
    """`settings` are `data.template`. Its file replaces the model's templates, and its arguments become defaults."""
    arguments = dict(settings)
    templates = {name: text.decode() for name, text in files.items() if name.endswith(".jinja")}
    others = {name: content for name, content in files.items() if name not in templates}
    if file := arguments.pop("chat_template", None):
        templates = {_TEMPLATE: read_text(Path(str(file)))}
    if templates and settings:
        others.pop("chat_template.json", None)  # A processor would take this one instead.
    return others | {name: (_defaults(arguments, text) + text).encode() for name, text in templates.items()}


def with_image_processor(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, bytes]:
    """`settings` are all of the processor's. They go wherever transformers looks for them."""
    changed = {"preprocessor_config.json": dict(settings)}
    if "image_processor" in (outer := json.loads(files.get("processor_config.json", b"{}"))):
        changed["processor_config.json"] = outer | {"image_processor": dict(settings)}
    return {**files, **{name: json.dumps(content, indent=2).encode() for name, content in changed.items()}}


def with_dtype(files: Mapping[str, bytes], precision: str) -> dict[str, bytes]:
    """The config, and each one inside it, names the dtype that loaders and servers then pick."""
    name = {"fp32": b"float32", "bf16": b"bfloat16"}[precision]
    return {**files, "config.json": re.sub(rb'(?<="dtype": ")b?float\d+', name, files["config.json"])}


def tokenizer_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """For an adapter, which a config.json would make look like a whole model."""
    return {name: it for name, it in files.items() if name not in ("config.json", "generation_config.json")}


def _defaults(arguments: Mapping[str, Any], template: str) -> str:
    """Jinja that writes nothing: transformers trims the line break after a block."""
    return "".join(
        f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n"
        for name, value in arguments.items()
        if name.isidentifier() and re.search(rf"\b{name}\b", template)
    )


def _literal(value: Any) -> str:
    """Jinja reads plain values as Python writes them. Any other, such as a date, becomes the text that it prints as."""
    return repr(json.loads(json.dumps(value, default=str)))
