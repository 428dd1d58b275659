"""An engine with its own copy of the weights, through sleep, wake and sync. Both ends are in this process."""

import asyncio

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.weight_sync import direct
from treadle.config import load_config
from treadle.engines.replica import BuiltinReplica
from treadle.errors import RunError
from treadle.launch.inputs import Lengths
from treadle.launch.specs import engine_spec, trainer_spec
from treadle.records import Batch, Request
from treadle.trainer.torch.rank import TrainerRank
from treadle.weight_sync.channels import TransferSettings

REQUEST = Request("r", tuple(range(5, 25)), seed=0, max_tokens=6)


@pytest.fixture(autouse=True)
def rehearse(monkeypatch):
    monkeypatch.setenv("TREADLE_REHEARSE", "1")


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "gpt2", "qwen3_5_text"])
def test_after_sleep_and_a_sync_it_serves_the_trainers_weights_and_no_old_prefix(
    config, model_of, family, level, tmp_path
):
    config = load_config(config | {"model": model_of(family)}, ["optimizer.lr=0.05", "train.offload=true"])
    trainer, replica = (
        TrainerRank(trainer_spec(config, 9)),
        BuiltinReplica(engine_spec(config, "rollout", Lengths(64, 64), True)),
    )
    direct.connect(trainer, replica, TransferSettings("disk", 16384, tmp_path, 60))

    async def cycle(version):
        await replica.pause()
        await replica.release(level)
        trainer.wake()
        turns = tuple(tiny.tangled_turns())
        weight = np.ones(sum(len(turn.ids) for turn in turns), np.float32)
        trainer.update(Batch(turns, {"weight": weight}), lambda scores, _: scores.logprob, version)
        trainer.release_gradients()
        await replica.wake_weights()
        assert all(parameter.isnan().all() for parameter in replica.policy.parameters()) == (level == 2)
        with pytest.raises(RunError, match="asleep"):
            await replica.engine.generate(REQUEST)
        with pytest.raises(RunError, match="which it does not hold"):
            await replica.resume(version)
        await direct.sync(trainer, replica, version)
        trainer.sleep()
        held = [*trainer.policy.parameters(), *trainer.optimizer.state()]
        assert not any(tensor.untyped_storage().nbytes() for tensor in held)
        await replica.resume(version)
        turn = await replica.engine.generate(REQUEST)
        trainer.wake()
        assert set(turn.versions) == {version}
        np.testing.assert_allclose(turn.logprobs, trainer.score([turn]).logprob, atol=1e-4)
        return turn.logprobs

    async def twice():
        return await cycle(1), await cycle(2)

    first, second = asyncio.run(twice())
    assert first != second


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", ["optimizer.lr=1e-6"]),
        ("qwen3_moe", ["train.lora={rank: 1, targets: [all-linear, experts]}"]),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("gpt_oss", ["optimizer.lr=1e-6"]),
                ("deepseek_v3", ["optimizer.lr=1e-6"]),
                ("gpt2", ["train.lora.rank=1"]),
                ("gpt_oss", ["train.lora={rank: 1, targets: experts}"]),
                ("qwen3", ["train.lora.rank=1", "train.quantize=4"]),
            ]
        ),
    ],
)
def test_a_delta_sync_is_small_and_leaves_the_trainers_weights_bit_for_bit(config, model_of, family, options, tmp_path):
    config = load_config(config | {"model": model_of(family)}, ["precision=bf16", "optimizer.lr=0.05", *options])
    trainer = TrainerRank(trainer_spec(config, 9))
    replica = BuiltinReplica(engine_spec(config, "rollout", Lengths(64, 64), True))
    settings = TransferSettings("disk", 16384, tmp_path, 60, delta=True, adapters=config.train.lora)
    direct.connect(trainer, replica, settings)
    whole = asyncio.run(direct.sync(trainer, replica, 0))
    turns = tuple(tiny.tangled_turns()[:4])
    batch = Batch(turns, {"weight": np.ones(sum(len(turn.ids) for turn in turns), np.float32)})
    for step in (1, 2):
        trainer.update(batch, lambda scores, _: scores.logprob, step)
        assert 0 < asyncio.run(direct.sync(trainer, replica, step, everything=False)) < whole / 6
        held = direct.weights_of(replica)
        expected = {name: tensor.to(held[name].dtype) for name, tensor in trainer.stream()}
        torch.testing.assert_close(held, expected, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "gpt2"])
def test_tensors_travel_under_the_checkpoints_names(config, model_of, family):
    config = load_config(config | {"model": model_of(family)})
    trainer = TrainerRank(trainer_spec(config, 1))
    torch.testing.assert_close(dict(trainer.stream()), load_file(f"{config.model}/model.safetensors"), atol=0, rtol=0)
