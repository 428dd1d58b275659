"""Images on four gloo ranks, some of which have none, against stock transformers."""

import numpy as np
import pytest

from tests import tiny_vision
from tests.model.test_vision import batch_of, stock_results
from tests.trainer.test_equivalence import relative_error
from tests.trainer.test_sharded import Holder
from treadle.algorithms.packing import split_across_ranks
from treadle.config import load_config
from treadle.runtime.waiting import wait
from treadle.trainer.client import RemoteTrainer

pytestmark = pytest.mark.parallel


@pytest.fixture(scope="module")
def ranks(cluster):
    return cluster.reserve(4).start(Holder, role="train", backend="gloo")


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, "vision=train") for family in tiny_vision.SHAPES),
        ("qwen2_5_vl", "vision=frozen"),
        ("qwen3_vl", "vision=train context=4"),
        ("gemma3", "vision=train context=2 activation_checkpointing=true"),
        ("idefics3", "vision=train context=2"),
    ],
)
def test_logprobs_and_gradients_are_the_stock_models(ranks, config, model_of, family, layout):
    folder, keys = model_of(family), [f"train.{it}" for it in (*layout.split(), "devices=4", "micro_batch_tokens=30")]
    config = load_config(config | {"rewards": ["f1"], "model": folder}, keys)
    ranks.call("build", config)
    ranks.span, batch = config.train.span, batch_of(folder)
    logprob, theirs = stock_results(folder, batch)
    np.testing.assert_allclose(RemoteTrainer(ranks).score(batch.turns).logprob, logprob, atol=1e-4, rtol=0)
    shards = split_across_ranks(batch.turns, 4 // ranks.span)
    calls = [ranks.send_to(rank, Holder.gradients, shards[rank // ranks.span].of(batch)) for rank in range(4)]
    ours = wait(calls, "the gradients")[0]
    tower = [name for name in ours if "vis" in name]
    assert bool(tower) == ("train" in layout)
    for names in filter(None, (ours, tower)):
        assert relative_error(ours, {name: theirs[name] for name in names}) < 1e-4
