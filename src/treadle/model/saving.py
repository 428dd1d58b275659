"""A plain Hugging Face folder from a model that is not one yet: a loaded model, or a peft adapter on its base."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from treadle.compat.bitsandbytes import import_offline
from treadle.errors import InputError, summary
from treadle.model import lora
from treadle.model.loading import ModelSource, decoder_path, load_model
from treadle.model.original import side_files, split_revision
from treadle.system.files import write_files

_PAIR = "Give both, as (model, tokenizer)."


def save_loaded(model: Any, tokenizer: Any, trust_remote_code: bool, folder: Path) -> None:
    """With any adapters merged in. Without a `tokenizer`, it gets that of the place that it was loaded from."""
    transformers.logging.disable_progress_bar()
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "config")):
        raise InputError(f"a {type(model).__name__} is not a transformers model.")
    if getattr(model, "is_quantized", False):
        raise InputError("a model that was loaded quantised cannot be stored. Give its name, and set train.quantize.")
    origin = _origin(model)
    tokenizer = tokenizer or _tokenizer_from(origin, model, trust_remote_code)
    if not hasattr(tokenizer, "apply_chat_template"):
        raise InputError(f"a model's pair is its tokenizer or processor, not a {type(tokenizer).__name__}.")
    if hasattr(model, "merge_and_unload"):
        model = _merged(copy.deepcopy(model).to("cpu", torch.float32))
    elif hasattr(model, "peft_config"):
        raise InputError("this model's adapters were not added by peft's PeftModel. Save them, and give that folder.")
    _save(model, tokenizer, origin, folder)


def save_merged(base: ModelSource, adapter: Path, classifies: bool, folder: Path) -> None:
    """In fp32, since bf16 would round much of an adapter's product away."""
    lora.check_installed("An adapter")
    import_offline()
    import peft

    for model in _classes_of(base, classifies):
        try:
            with warnings.catch_warnings(action="ignore"):  # What peft only warns of is refused below.
                wrapped = peft.get_peft_model(model, peft.PeftConfig.from_pretrained(adapter))
                report = wrapped.load_adapter(adapter, "default", torch_device="cpu")
        except Exception as error:  # peft, safetensors and torch each have their own kinds.
            problem = summary(error)
            continue
        if strays := [*report.unexpected_keys, *report.missing_keys]:
            problem = f"Only one of them has {strays[0]}."
            continue
        has_own = (adapter / "tokenizer_config.json").is_file()
        own = has_own and AutoTokenizer.from_pretrained(adapter, trust_remote_code=base.trust_remote_code)
        return _save(_merged(wrapped), own or base.tokenizer, base.reference, folder)
    raise InputError(f"the adapter does not fit its base, {base.name}. {problem}")


def _classes_of(base: ModelSource, classifies: bool) -> Iterator[Any]:
    """The base as each class that an adapter may have been trained on. They name a vision model's layers apart."""
    if classifies:
        yield base.load(AutoModelForSequenceClassification, num_labels=1, dtype=torch.float32)
        return
    yield load_model(base, torch.float32)
    if base.whole or decoder_path(base) != "model":
        with contextlib.suppress(ValueError):  # Not every family has the other class.
            yield base.load(AutoModelForCausalLM if base.whole else AutoModelForImageTextToText, dtype=torch.float32)


def _merged(wrapped: Any) -> Any:
    try:
        return wrapped.merge_and_unload()
    except (AttributeError, ValueError, NotImplementedError) as error:  # Such as of prompt tuning.
        raise InputError(f"the adapter cannot be merged into its base. {summary(error)}") from None


def _origin(model: Any) -> str:
    name, commit = str(model.config.name_or_path), getattr(model.config, "_commit_hash", None)
    return f"{name}@{commit}" if commit and not Path(name).exists() else name


def _tokenizer_from(origin: str, model: Any, trust_remote_code: bool) -> Any:
    name, revision = split_revision(origin)
    if not name:
        raise InputError(f"this model was not loaded from anywhere, so its tokenizer is not known. {_PAIR}")
    try:
        config, tokenizer = (
            kind.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
            for kind in (AutoConfig, AutoTokenizer)
        )
    except Exception as error:  # The hub, the JSON parser and each tokenizer raise their own kinds.
        raise InputError(f"the tokenizer of {name} cannot be loaded. {_PAIR} {summary(error)}") from None
    if config.get_text_config().vocab_size != model.config.get_text_config().vocab_size:
        raise InputError(f"this model's embeddings were resized, so {name} may not have its tokenizer. {_PAIR}")
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{name} has no tokenizer files. {_PAIR}")
    return tokenizer


def _save(model: Any, tokenizer: Any, origin: str, folder: Path) -> None:
    with contextlib.suppress(OSError, ValueError):  # Where it came from may be gone.
        files = side_files(origin) if origin else {}
        write_files(folder, {name: it for name, it in files.items() if "processor" in name or "LICENSE" in name})
    tokenizer = copy.deepcopy(tokenizer)
    if core := getattr(getattr(tokenizer, "tokenizer", tokenizer), "backend_tokenizer", None):
        core.no_padding()  # It remembers those of its last call, which would make it look changed.
        core.no_truncation()
    try:
        model.save_pretrained(folder)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"this model cannot be saved. {summary(error)}") from None
    tokenizer.save_pretrained(folder)
