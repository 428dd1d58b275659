"""A model's files as they came, and what an export takes from them: side files, and the tensors that are never loaded.

A vision tower or the layers for multi-token prediction (MTP) are in the checkpoint, but not in the model that trains.
"""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from treadle.model.dequantize import plain_files, plain_tensor

Specs = Mapping[str, tuple[tuple[int, ...], torch.dtype]]
Getter = Callable[[str], Tensor]  # It is asked for each name once, in order.

_SIDE_FILES = ("*.json", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.md", "*.py", "LICENSE*", "NOTICE*")
# These describe the weights' files, or a training that is over.
_STALE = (
    ".*",
    "*/*",
    "*.index.json",
    "*quant*config.json",
    "adapter_config.json",
    "trainer_state.json",
    "*_results.json",
)
_LARGEST_SIDE_FILE = 64 << 20


def split_revision(model: str) -> tuple[str, str | None]:
    """A hub id may have a revision after `@`. A folder's name is never taken apart."""
    name, _, revision = model.partition("@")
    return (name, revision) if revision and not Path(model).expanduser().exists() else (model, None)


def file_of(model: str, name: str) -> str:
    """Its path, after any download. It raises OSError if the model has no such file."""
    repository, revision = split_revision(model)
    if (path := cached_file(repository, name, revision=revision)) is None:  # As it is for a missing config.json.
        raise FileNotFoundError(f"{model} has no {name}")
    return path


def side_files(model: str) -> dict[str, bytes]:
    """Such as a processor's config, `tokenizer.model` and the licence."""
    folder = Path(model)
    if not folder.is_dir():
        folder = Path(file_of(model, "config.json")).parent
        with contextlib.suppress(OSError):  # With no network, there is only what has been downloaded.
            name, revision = split_revision(model)
            wanted: dict[str, Any] = {"allow_patterns": list(_SIDE_FILES), "ignore_patterns": list(_STALE)}
            folder = Path(snapshot_download(name, revision=revision, **wanted))
    return {
        path.name: path.read_bytes()
        for path in sorted(folder.iterdir())
        if _matches(path, _SIDE_FILES) and not _matches(path, _STALE) and path.stat().st_size <= _LARGEST_SIDE_FILE
    }


def _matches(path: Path, patterns: tuple[str, ...]) -> bool:
    return path.is_file() and any(fnmatch(path.name, pattern) for pattern in patterns)


def quantization_of(model: str) -> dict[str, Any]:
    """The `quantization_config` of a checkpoint that ships quantised. Empty for any other."""
    with contextlib.suppress(OSError):
        config = json.loads(Path(model if Path(model).is_file() else file_of(model, "config.json")).read_bytes())
        return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
    return {}


def tensor_files(model: str) -> dict[str, str]:
    """The file of each tensor, as if none were quantised. Empty unless they are safetensors."""
    return plain_files(_stored_files(model)) if quantization_of(model) else _stored_files(model)


def tensor_reader(model: str) -> Callable[[str], Tensor]:
    """For any name of `tensor_files`."""
    files, settings = _stored_files(model), quantization_of(model)
    path = functools.cache(functools.partial(file_of, model))  # Of a hub model, each takes a request.

    def read(name: str) -> Tensor:
        with safe_open(path(files[name]), "pt") as file:
            return file.get_tensor(name)

    return functools.partial(plain_tensor, stored=files, read=read, settings=settings) if settings else read


def _stored_files(model: str) -> dict[str, str]:
    with contextlib.suppress(OSError), safe_open(file_of(model, "model.safetensors"), "pt") as file:
        return dict.fromkeys(file.keys(), "model.safetensors")
    with contextlib.suppress(OSError):
        return json.loads(Path(file_of(model, "model.safetensors.index.json")).read_bytes())["weight_map"]
    return {}


def never_loaded(model: str, loaded: Specs) -> dict[str, str]:
    """Their files. Where loading renamed some for good, the rest may be stale copies of those, so none is given."""
    files = tensor_files(model)
    return {name: file for name, file in files.items() if name not in loaded} if loaded.keys() <= files.keys() else {}


def completed(model: str, specs: Specs, get: Getter) -> tuple[Specs, Getter]:
    """The trained tensors and those that were never loaded. A copy of the embeddings is a copy of the trained ones."""
    others = never_loaded(model, specs)
    if not others:
        return specs, get
    read = tensor_reader(model)
    embeddings = [name for name in specs if re.search(r"embed|\bwte\b", name)]
    tied: dict[str, list[str]] = {name: [] for name in embeddings}
    rest = {}
    for name in others:
        tensor = read(name)
        twins = (
            it for it in embeddings if specs[it][0] == tensor.shape and tensor.ndim == 2 and read(it).equal(tensor)
        )
        if twin := next(twins, None):
            tied[twin].append(name)
        else:
            rest[name] = (tuple(tensor.shape), tensor.dtype)
    waiting: dict[str, Tensor] = {}

    def get_any(name: str) -> Tensor:
        if name not in specs:
            return waiting.pop(name) if name in waiting else read(name)
        tensor = get(name)
        waiting.update(dict.fromkeys(tied.get(name, ()), tensor))
        return tensor

    trained = {each: spec for name, spec in specs.items() for each in (name, *tied.get(name, ()))}
    return trained | rest, get_any
