"""`lora.init`: the rest of each `lora` section follows from the adapter that it names."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch

from treadle.config import Config
from treadle.config.roles import Role, TrainConfig
from treadle.errors import InputError
from treadle.launch.references import RunReference, is_run
from treadle.launch.revisions import Revisions
from treadle.model.adapter_files import completed, read_settings
from treadle.model.loading import ModelSource, empty_model

log = logging.getLogger(__name__)


def with_adapters(
    config: Config, revisions: Revisions, policy: ModelSource, others: Mapping[str, ModelSource]
) -> Config:
    """The config has been `pinned`, so each `init` is a folder in peft's format."""
    for role in config.roles_that("trains"):
        train, key, source = role.section, f"{role.key}.lora", others.get(role.name, policy)
        assert isinstance(train, TrainConfig)
        if not (train.lora and train.lora.init):
            continue
        try:
            _check_roles(config, role, revisions)
            lora = completed(train.lora, empty_model(source, torch.float32), train.trains_tower)
        except InputError as error:
            raise InputError(f"{key}.init: {error}") from None
        base = read_settings(Path(train.lora.init)).get("base_model_name_or_path")
        if base and Path(str(base)).name != Path(source.name).name:
            log.warning(f"{key}.init was trained on {base}, and goes on from {source.name}. They should be the same.")
        config = config.updated({key: lora})
    return config


def _check_roles(config: Config, role: Role, revisions: Revisions) -> None:
    model, init = revisions.asked.get(role.model_key) or role.model, revisions.asked[f"{role.key}.lora.init"]
    if init and _origin(model) == _origin(init):
        raise InputError(f"`{role.model_key}` is that too, so the adapter would be applied twice. Name its base there.")
    for scorer in config.roles_that("scores") if role == config.trainer else ():
        if scorer.model_key == role.model_key and scorer.section.workers:
            raise InputError(
                f"the replicas of {scorer.key} would lack the adapter. Leave its `devices` out, "
                f"or set {scorer.key}.model={init}."
            )


def _origin(name: str) -> Path:
    """The same for a run, its checkpoints, its `model/` and its `adapter/`."""
    path = RunReference.parse(name).path
    return path.parent if path.name in ("model", "adapter") and is_run(path.parent) else path
