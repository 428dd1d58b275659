"""A real trainer's state, out to a checkpoint's names and back."""

import itertools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import tiny
from treadle.checkpoint import export
from treadle.checkpoint.tensors import Shard
from treadle.config import load_config
from treadle.launch.specs import trainer_spec
from treadle.model.loading import describe, find_model
from treadle.model.names import checkpoint_parts, stored_tensors
from treadle.records import Batch
from treadle.system.files import write_files
from treadle.trainer.torch.rank import TrainerRank

TURNS = tuple(tiny.tangled_turns())
BATCH = Batch(TURNS, {"weight": np.ones(sum(len(turn.ids) for turn in TURNS), np.float32)})


def logprob(scores, _):
    return scores.logprob


def rank_of(config, *overrides):
    config = load_config(config, overrides)
    return TrainerRank(trainer_spec(config, 9))


def state(rank):
    return {shard.name: shard.tensor.clone() for shard in rank.shards()}


def test_the_optimizer_loads_whole_even_while_gradients_exist(config, tmp_path):
    saver, loader = rank_of(config, "precision=bf16"), rank_of(config, "precision=bf16")
    for step in (1, 2, 3):
        saver.update(BATCH, logprob, step)
    saver.stage()
    saver.write(tmp_path, 60, 60)
    saver.close()
    loader.backward(BATCH, logprob)
    assert loader.load(tmp_path) is None and state(loader)["updates"] == 3
    assert saver.update(BATCH, logprob, 4).grad_norm == loader.update(BATCH, logprob, 4).grad_norm
    torch.testing.assert_close(state(loader), state(saver), atol=0, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_any_split_gives_boxes_that_tile_the_tensors_on_disk(model_of, family):
    model, disk = tiny.stock(model_of(family)), load_file(f"{model_of(family)}/model.safetensors")
    parts = checkpoint_parts(model)
    for ranks, axis in itertools.product((1, 3, 5), (0, -1)):
        found = {name: torch.zeros_like(tensor) for name, tensor in disk.items()}
        for name, tensor in stored_tensors(model).items():
            start = [0] * tensor.ndim
            for box in tensor.detach().chunk(ranks, axis):
                for part in parts[name]:
                    if held := part.within(box.clone(), start, tensor.shape):
                        found[part.name][Shard("", (), *held).box] += held[1]
                start[axis] += box.shape[axis]
        torch.testing.assert_close(found, disk, atol=0, rtol=0)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "deepseek_v3"])
def test_an_export_in_several_files_loads_as_the_same_model(config, model_of, family, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 30_000)
    write_files(tmp_path, describe(find_model(folder := model_of(family))))
    rank_of(config, f"model={folder}").export(tmp_path, False)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and (tmp_path / "model.safetensors.index.json").exists()
    torch.testing.assert_close(model.state_dict(), tiny.stock(folder).state_dict(), atol=0, rtol=0)
    assert model.generation_config == tiny.stock(folder).generation_config
