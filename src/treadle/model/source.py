"""All that can be known of a model without loading its weights."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig

from treadle.errors import InputError, summary


@dataclass(frozen=True)
class ModelSource:
    name: str
    trust_remote_code: bool
    config: Any  # Of the text model.
    tokenizer: Any
    stop_ids: frozenset[int]

    @property
    def context(self) -> int | None:
        """The most tokens in a prompt and its completion together."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length, every position's encoding depends on the longest sequence beside it.
            return rope["original_max_position_embeddings"]
        length = getattr(self.config, "max_position_embeddings", None)
        return length if length and length > 0 else None


def find_model(name: str, trust_remote_code: bool = False) -> ModelSource:
    transformers.logging.disable_progress_bar()
    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder)
        if not (folder / "config.json").is_file():
            hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
            raise InputError(f"model: the folder {name} has no config.json.{hint}")
    elif name.startswith((".", "/", "~")) or name.count("/") > 1 or folder.exists():
        raise InputError(f"model: there is no folder {name}.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # The hub, the JSON parser and each tokenizer raise their own kinds.
        if "trust_remote_code" in str(error):
            raise InputError(f"model: {name} runs code of its own. If you trust it, set trust_remote_code.") from None
        kind = "a model that can be read" if folder.is_dir() else "a folder, or a model that the hub serves"
        raise InputError(f"model: `{name}` is not {kind}. {summary(error)}") from None
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and "AutoModelForCausalLM" not in getattr(
        config, "auto_map", ()
    ):
        raise InputError(f"model: {name} is a {config.model_type} model, not a causal language model.")
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"model: {name} has no tokenizer files.")
    text = config.get_text_config(decoder=True)
    return ModelSource(name, trust_remote_code, text, tokenizer, _stop_ids(name, config, text, tokenizer))


def _stop_ids(name: str, *holders: Any) -> frozenset[int]:
    """The only use made of a model's generation defaults."""
    with contextlib.suppress(OSError):  # Not every model has them.
        holders = (*holders, GenerationConfig.from_pretrained(name))
    ids: set[int] = set()
    for holder in holders:
        if (eos := getattr(holder, "eos_token_id", None)) is not None:
            ids.update([eos] if isinstance(eos, int) else eos)
    return frozenset(ids)
