"""A model from disk or the hub: all that can be known without its weights, and then those, as a `Policy`."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoImageProcessor,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
    ProcessorMixin,
)
from transformers.dynamic_module_utils import custom_object_save
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from treadle.accelerator.matmul import use_fastest
from treadle.chat.images import FAMILIES, ImageReader
from treadle.compat.transformers import LazyTensor, convert_as_if_loaded
from treadle.errors import InputError, summary
from treadle.model.dequantize import can_read
from treadle.model.original import quantization_of, side_files, split_revision, tensor_files, tensor_reader
from treadle.model.policy import Policy, probe
from treadle.model.score_head import SCORE, add_score_layer
from treadle.system.files import write_files


@dataclass(frozen=True)
class ModelSource:
    reference: str  # A folder, or a hub id with any revision after `@`.
    trust_remote_code: bool
    config: Any  # Of the text model.
    tokenizer: Any
    stop_ids: frozenset[int]
    estimates_tokens: bool = False  # It came with no tokenizer, and this one is good only for lengths.
    whole: Any = None  # The config around `config`, if the model is loaded with its vision tower.
    scalar: bool = False  # Whether it is loaded with a score head.

    @property
    def name(self) -> str:
        return split_revision(self.reference)[0]

    @property
    def revision(self) -> str | None:
        return split_revision(self.reference)[1]

    def load(self, kind: Any, **options: Any) -> Any:
        """By `kind.from_pretrained`."""
        return kind.from_pretrained(
            self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
        )

    def plain_config(self, **options: Any) -> Any:
        """The whole config, as if the checkpoint were not quantised."""
        config = self.load(AutoConfig, **options)
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
        return config

    @functools.cached_property
    def quantization(self) -> str | None:
        """The method of a checkpoint that ships quantised."""
        settings = quantization_of(self.reference)
        return settings.get("quant_method", "an unnamed method") if settings else None

    def check_loadable(self, key: str = "model") -> None:
        if self.quantization and not can_read(self.quantization, self.config.model_type):
            raise InputError(
                f"{key}: {self.name} is quantised with {self.quantization}, and Treadle can dequantise only fp8 and "
                "gpt-oss's mxfp4. Use its unquantised release, with train.quantize if memory is short."
            )

    @property
    def classifier(self) -> str | None:
        """The name of its family's sequence classifier."""
        kind = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(self.whole or self.config), None)
        return kind and kind.__name__

    @property
    def pad_id(self) -> int:
        """A sequence classifier scores the last token that is not this one."""
        ids = (getattr(self.config, "pad_token_id", None), self.tokenizer.pad_token_id, *sorted(self.stop_ids), 0)
        return next(it for it in ids if it is not None)

    @property
    def auto_class(self) -> Any:
        return AutoModelForImageTextToText if self.whole else AutoModelForCausalLM

    def image_reader(self, settings: Mapping[str, Any]) -> ImageReader | None:
        if settings and not self.whole:
            raise InputError(f"data.image is set, but {self.name} reads no images.")
        return ImageReader(self.whole, self._image_processor, settings) if self.whole else None

    def _image_processor(self, **settings: Any) -> Any:
        """Always Pillow's, so that the pixel values do not depend on whether torchvision is installed."""
        try:
            return self.load(AutoImageProcessor, backend="pil", **settings)
        except Exception as error:  # The hub, the JSON parser and each processor raise their own kinds.
            raise InputError(f"the image processor of {self.name} cannot be loaded. {summary(error)}") from None

    @property
    def context(self) -> int | None:
        """The most tokens in a prompt and its completion together."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length, every position's encoding depends on the longest sequence beside it.
            return rope["original_max_position_embeddings"]
        length = getattr(self.config, "max_position_embeddings", None)
        return length if length and length > 0 else None


def find_config(reference: str, trust_remote_code: bool, needs_tokenizer: bool) -> tuple[str, Any]:
    """The reference with any `~` expanded, and the model's whole config."""
    transformers.logging.disable_progress_bar()
    name, revision = split_revision(reference)
    path = Path(name).expanduser()
    if revision and path.exists():
        raise InputError(f"revision is for a model on the hub, and {name} is a folder.")
    if path.is_dir() and not (path / "config.json").is_file():
        raise InputError(f"model: the folder {path} has no config.json.{_hint(path)}")
    if needs_tokenizer and path.name == "model" and _is_checkpoint(path.parent) and not any(path.glob("*.safetensors")):
        raise InputError(f"model: the folder {path} has no weights.{_hint(path.parent)}")
    if path.is_dir() or (path.is_file() and not needs_tokenizer):
        reference = str(path)
    elif name.startswith((".", "/", "~")) or name.count("/") > 1 or path.exists():
        raise InputError(f"model: there is no folder {name}.")
    return reference, load_part(AutoConfig, reference, trust_remote_code)


def find_model(reference: str, trust_remote_code: bool = False, needs_tokenizer: bool = True) -> ModelSource:
    """Unless it `needs_tokenizer`, a config.json alone will do, and tokens are then only estimated."""
    reference, config = find_config(reference, trust_remote_code, needs_tokenizer)
    name, revision = split_revision(reference)
    whole = config if config.model_type in FAMILIES and not _lacks_tower(Path(name)) else None
    built_in = whole or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if not built_in and "AutoModelForCausalLM" not in getattr(config, "auto_map", ()):
        raise InputError(f"model: {name} is a {config.model_type} model, not a causal language model.")
    text = config.get_text_config(decoder=True)
    try:
        tokenizer = load_part(AutoTokenizer, reference, trust_remote_code)
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise InputError(f"model: {name} has no tokenizer files.")
    except InputError:
        if needs_tokenizer:
            raise
        return ModelSource(
            reference, trust_remote_code, text, _estimator(), frozenset({0}), estimates_tokens=True, whole=whole
        )
    if whole:  # The tokenizer's own template may know no images.
        tokenizer.chat_template = (
            ProcessorMixin.get_processor_dict(name, revision=revision)[0].get("chat_template")
            or tokenizer.chat_template
        )
    return ModelSource(
        reference, trust_remote_code, text, tokenizer, _stop_ids(reference, config, text, tokenizer), whole=whole
    )


def _lacks_tower(folder: Path) -> bool:
    """Whether someone has saved only the text model's weights, beside the whole model's config."""
    names = tensor_files(str(folder)) if folder.is_dir() else {}
    return bool(names) and not any("visual" in name or "vision" in name for name in names)


def _is_checkpoint(folder: Path) -> bool:
    return (folder / "checkpoint.json").is_file()


def _hint(folder: Path) -> str:
    """For a run's folder or a part of one, where its model is to be had."""
    run = folder.parent if folder.name in ("checkpoints", "adapter") else folder
    if (run / "model").is_dir() and not _is_checkpoint(run):
        return f" Did you mean {run / 'model'}?"
    if _is_checkpoint(run) or any(run.glob("checkpoints/step-*")):
        return f" Did you mean {run}?"
    return ""


def load_part(kind: Any, reference: str, trust_remote_code: bool) -> Any:
    name, revision = split_revision(reference)
    try:
        return kind.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:  # The hub, the JSON parser and each tokenizer raise their own kinds.
        if not trust_remote_code and _has_own_code(name):
            raise InputError(f"model: {name} runs code of its own. If you trust it, set trust_remote_code.") from None
        what = "a model that can be read" if Path(name).exists() else "a folder, or a model that the hub serves"
        raise InputError(f"model: `{reference}` is not {what}. {summary(error)}") from None


def _has_own_code(name: str) -> bool:
    with contextlib.suppress(Exception):  # Then it cannot be read at all, which the caller reports.
        return "auto_map" in PreTrainedConfig.get_config_dict(name)[0] or "auto_map" in get_tokenizer_config(name)
    return False


def _estimator() -> Any:
    """A tokenizer that makes a token of every three characters."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]{1,3}"), "isolated")
    template = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


def _stop_ids(reference: str, *holders: Any) -> frozenset[int]:
    """The ids that end a turn. This is the only use made of a model's generation defaults."""
    name, revision = split_revision(reference)
    with contextlib.suppress(OSError):  # Not every model has them.
        holders = (*holders, GenerationConfig.from_pretrained(name, revision=revision))
    ids: set[int] = set()
    for holder in holders:
        if (eos := getattr(holder, "eos_token_id", None)) is not None:
            ids.update([eos] if isinstance(eos, int) else eos)
    return frozenset(ids)


Adapt = Callable[[Any], object]  # Changes a model that has just been made: it adds adapters, or splits it.


def load_model(source: ModelSource, dtype: torch.dtype | str, mapped: bool = False) -> Any:
    """The stock model on the CPU. It stays in evaluation mode for good, which is what turns dropout off.

    With `mapped`, parameters may stay memory-mapped. They then take no memory, and cannot be offloaded.
    """
    source.check_loadable()
    try:
        model, report = _pretrained(source, dtype=dtype, output_loading_info=True)
    except MemoryError:
        raise
    except Exception as error:  # safetensors, the hub and torch each have their own kinds.
        raise InputError(f"model: the weights of {source.name} cannot be loaded. {summary(error)}") from None
    if source.scalar:
        add_score_layer(model, stored_score(source))
    if missing := sorted(name for name in report["missing_keys"] if not source.scalar or name in model.state_dict()):
        raise InputError(f"model: {source.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    for parameter in model.parameters():
        if not mapped and not parameter.untyped_storage().resizable():
            parameter.data = parameter.data.clone()
    return model.eval()


def stored_score(source: ModelSource) -> torch.Tensor | None:
    if SCORE not in tensor_files(source.reference):
        return None
    weight = tensor_reader(source.reference)(SCORE)
    if len(weight) != 1:
        raise InputError(f"model: {source.name} is a classifier of {len(weight)} labels, and a score is one number.")
    return weight


def _pretrained(source: ModelSource, **options: Any) -> tuple[Any, Any]:
    if not source.quantization:
        return source.load(source.auto_class, **options)
    # transformers is shown only the plain tensors, so it names and saves them as it would any checkpoint's.
    read, empty = tensor_reader(source.reference), empty_model(source, torch.float32)
    tensors = {name: LazyTensor(functools.partial(read, name)) for name in tensor_files(source.reference)}
    model, report = type(empty).from_pretrained(None, config=empty.config, state_dict=tensors, **options)
    model.name_or_path = source.name
    return model, report


def empty_model(source: ModelSource, dtype: torch.dtype) -> Any:
    """The same model on the meta device."""
    config = source.plain_config()
    with torch.device("meta"):
        model = source.auto_class.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code)
    if source.scalar:
        add_score_layer(model)
    return model.eval()


def named_skeleton(source: ModelSource, dtype: torch.dtype) -> Any:
    """An empty model whose tensors have the same names on disk as a loaded one's."""
    model = empty_model(source, dtype)
    if names := tensor_files(source.reference):
        convert_as_if_loaded(model, names)
    return model


def decoder_path(source: ModelSource) -> str:
    """Where the checkpoint's own class has the layers that the loaded model has under `model`."""
    config = source.plain_config()
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return "model"
    kind = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    if isinstance(empty_model(source, torch.float32), kind):
        return "model"
    with torch.device("meta"):
        whole = kind(config)
    return next(name for name, module in whole.named_modules() if module is whole.get_decoder())


def describe(source: ModelSource) -> dict[str, bytes]:
    """The files that make weights a Hugging Face folder of the original class: configs, tokenizer and side files."""
    model = empty_model(source, torch.float32)
    config = model.config
    config.architectures = [type(model).__name__]
    if decoder_path(source) != "model" and tensor_files(source.reference):
        config = source.plain_config(dtype=torch.float32)
    if source.scalar:
        config.update({"architectures": [source.classifier], "num_labels": 1})
        config.get_text_config(decoder=True).pad_token_id = source.pad_id
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_files(folder, side_files(source.reference))
        if model.is_remote_code():
            custom_object_save(model, name, config=config)
        config.save_pretrained(folder)
        source.tokenizer.save_pretrained(folder)
        with contextlib.suppress(OSError):  # Not every model has generation defaults.
            # Not `save_pretrained`, which refuses some that load.
            GenerationConfig.from_pretrained(source.name, revision=source.revision).to_json_file(
                folder / "generation_config.json"
            )
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def load_policy(source: ModelSource, dtype: torch.dtype, device: torch.device, adapt: Adapt | None = None) -> Policy:
    model = load_model(source, dtype)
    if adapt:
        adapt(model)
    use_fastest(model.to(device))
    return Policy(model, probe(model, dtype), dtype)
