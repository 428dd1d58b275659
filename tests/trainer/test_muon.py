"""Muon against torch's own on stock transformers, on several ranks, and across a resume."""

import pytest
import torch

import treadle
from tests import tiny
from tests.launch.test_resume import assert_identical
from tests.launch.test_train import again
from tests.trainer.test_sharded import BATCH, logprob
from treadle.config import load_config
from treadle.launch.specs import trainer_spec
from treadle.trainer.torch.rank import TrainerRank, start_rank

MUON = ["optimizer={name: muon, lr: 0.01, weight_decay: 0.1, momentum: 0.9, max_grad_norm: null}"]


def gradients(shapes, step):
    generator = torch.Generator().manual_seed(step)
    return {name: torch.randn(shape, generator=generator) for name, shape in sorted(shapes.items())}


def after_two_steps(rank):
    """On the same gradients everywhere, since Muon's bf16 magnifies any rounding in them."""
    masters = rank.optimizer.masters
    for step in (1, 2):
        for name, whole in gradients({name: it.shape for name, it in masters.items()}, step).items():
            master = masters[name]
            if hasattr(master, "placements"):
                whole = torch.distributed.tensor.distribute_tensor(whole, master.device_mesh, master.placements)
            master.grad = whole
        rank.optimizer.step(0.01)
    return {name: it.full_tensor() if hasattr(it, "placements") else it for name, it in masters.items()}


def by_torch(folder):
    parameters = dict(tiny.stock(folder).requires_grad_(False).named_parameters())
    hidden = [name for name in parameters if name.endswith(("_proj", "_proj.weight"))]
    experts = {name: list(parameters[name]) if parameters[name].ndim == 3 else [parameters[name]] for name in hidden}
    matrices = [matrix for some in experts.values() for matrix in some]
    muon = torch.optim.Muon(matrices, lr=0.01, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    rest = [
        {"params": it, "weight_decay": 0.1 * (it.ndim > 1)} for name, it in parameters.items() if name not in hidden
    ]
    adamw = torch.optim.AdamW(rest, lr=0.01)
    for step in (1, 2):
        for name, whole in gradients({name: it.shape for name, it in parameters.items()}, step).items():
            parameters[name].grad = whole
            for matrix, gradient in zip(experts[name], whole, strict=True) if whole.ndim == 3 else ():
                matrix.grad = gradient
        muon.step()
        adamw.step()
    return parameters


def spec(config, folder, *overrides):
    return trainer_spec(load_config(config | {"model": folder, "rewards": "f1"}, [*MUON, *overrides]), 2)


@pytest.mark.parametrize(("family", "precision"), [("llama", "bf16"), ("qwen3_moe", "fp32")])
def test_it_is_torchs_muon_on_each_hidden_matrix_and_adamw_on_the_rest(config, model_of, family, precision):
    rank = TrainerRank(spec(config, model_of(family), f"precision={precision}"))
    torch.testing.assert_close(after_two_steps(rank), by_torch(model_of(family)), atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["train.shards=2", "train.tensor=2", "train.expert=2"])
def test_it_is_the_same_on_two_ranks(cluster, config, model_of, layout):
    folder = model_of("qwen3_moe")
    ranks = cluster.reserve(2).start(start_rank, spec(config, folder, "train.devices=2", layout), backend="gloo")
    torch.testing.assert_close(ranks.run(after_two_steps)[0], by_torch(folder), atol=1e-6, rtol=0)
    assert ranks.call("update", BATCH, logprob, 1)[0].grad_norm > 0
    ranks.close()


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["null", "{}"])
def test_it_resumes_bit_for_bit(resumable, lora):
    config = resumable | {"checkpoint": {"keep": 0}, "eval": {"every": 1}}
    options = [*MUON, f"train.lora={lora}", "steps=2"]
    again(config, "broken", *options, "steps=1", "checkpoint.keep=1")
    resumed, unbroken = (again(config, name, *options) for name in ("broken", "unbroken"))
    assert_identical(resumed, unbroken)


def test_where_it_cannot_work_it_is_refused(config):
    for overrides, problem in [([*MUON, "train.backend=megatron"], "is muon"), (["optimizer.momentum=0.5"], "Muon's")]:
        with pytest.raises(treadle.InputError, match=problem):
            load_config(config, overrides)
