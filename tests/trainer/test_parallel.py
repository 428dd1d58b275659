"""Each layout of each back end on four gloo ranks, against stock transformers and against one process."""

import numpy as np
import pytest
import torch

from tests import tiny
from tests.algorithms import naive
from tests.launch.test_train import weights
from tests.trainer.test_equivalence import TURNS
from tests.trainer.test_sharded import BATCH, Holder, links_between, logprob, usage
from treadle.launch.roles import trainer_spec
from treadle.runtime.process_groups import World
from treadle.trainer.client import RemoteScorer, RemoteTrainer
from treadle.trainer.megatron import start
from treadle.trainer.torch.rank import TrainerRank, start_rank

MORE = pytest.mark.parallel


class Either(Holder):
    megatrons = slice(0, 0)

    def build(self, config):
        groups, megatron = World.current._groups, config.train.backend == "megatron"
        # Megatron makes dozens of groups, and each has a thread that polls, so an earlier trainer's must go.
        for group in groups[self.megatrons]:
            group.shutdown()
        del groups[self.megatrons]
        before = len(groups)
        self.rank = (start.start_rank if megatron else start_rank)(trainer_spec(config, 20))
        self.megatrons = slice(before, len(groups) if megatron else before)


@pytest.fixture(scope="module")
def ranks(cluster):
    return cluster.reserve(4).start(Either, role="train", backend="gloo", timeout=40)


def build(ranks, config):
    ranks.call("build", config)
    ranks.span, ranks.stages = config.train.span, config.train.pipeline
    return RemoteTrainer(ranks)


def configure(model, teacher, recipe, layout, *overrides):
    backend, *degrees = layout.split()
    return naive.configure(
        model,
        teacher,
        recipe,
        "train.devices=4",
        f"train.backend={backend}",
        *(f"train.{it}" for it in degrees),
        *overrides,
    )


def served(ranks):
    return ranks.run(lambda holder: {name: tensor.clone() for name, tensor in holder.stream()})[-1]


def step(ranks, config):
    return naive.real_step(
        config, build(ranks, config), RemoteScorer(ranks, "reference"), RemoteScorer(ranks, "teacher")
    )


def alone(config):
    """The same step in this process: its metrics, and the weights afterwards."""
    single = {"devices": 1, "backend": "torch", "tensor": 1, "pipeline": 1, "context": 1, "expert": 1}
    config = config.model_copy(update={"train": config.train.model_copy(update=single)})
    rank = TrainerRank(trainer_spec(config, 20))
    return naive.real_step(config, rank, rank.frozen.get("reference"), rank.frozen.get("teacher")), dict(rank.stream())


def assert_same_step(ranks, config, tolerance=1e-4):
    (expected, after), metrics = alone(config), step(ranks, config)
    assert metrics == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
    torch.testing.assert_close(served(ranks), after, atol=tolerance, rtol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "megatron tensor=2 pipeline=2"),
        ("qwen3_moe", "megatron expert=2 pipeline=2"),
        ("qwen3", "torch tensor=2 context=2"),
        pytest.param("qwen3", "megatron tensor=2 context=2", marks=MORE),
        pytest.param("qwen3_moe", "torch expert=2 tensor=2", marks=MORE),
        pytest.param("qwen2", "megatron tensor=2", marks=MORE),
        pytest.param("mistral", "megatron pipeline=2 activation_checkpointing=true", marks=MORE),
        pytest.param("llama", "megatron context=4", marks=MORE),
        pytest.param("qwen3_moe", "megatron expert=4 tensor=2", marks=MORE),
        pytest.param("qwen3_moe", "megatron expert=2 context=2", marks=MORE),
        pytest.param("llama", "torch tensor=2 shards=2", marks=MORE),
        pytest.param("gemma3_text", "torch tensor=2 activation_checkpointing=true", marks=MORE),
        pytest.param("qwen3_moe", "torch expert=2 shards=2", marks=MORE),
        pytest.param("gpt_oss", "torch expert=4 context=4", marks=MORE),
    ],
)
@pytest.mark.parametrize(
    "recipe", ["entropy", *(pytest.param(recipe, marks=MORE) for recipe in ("jsd", "top_k", "gspo"))]
)
def test_weights_go_in_and_out_unchanged_and_a_step_is_that_of_one_process(
    ranks, model_of, family, layout, recipe, tmp_path
):
    teacher = model_of("qwen3" if family != "qwen3" else "llama")
    config = configure(
        model_of(family), teacher, recipe, layout, "train.micro_batch_tokens=25", "optimizer.max_grad_norm=0.5"
    )
    if recipe == "entropy":
        learner, stock = build(ranks, config), tiny.stock(config.model)
        learner.export(tmp_path)
        for found in (served(ranks), weights(tmp_path)):
            torch.testing.assert_close(found, weights(config.model), atol=0, rtol=0)
        expected = torch.cat([tiny.stock_logprobs(stock, t.context, t.ids, naive.TEMPERATURE) for t in TURNS]).detach()
        np.testing.assert_allclose(learner.score(TURNS).logprob, expected, atol=1e-4, rtol=0)
    assert_same_step(ranks, config)


@pytest.mark.parametrize(
    "rope", [{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}]
)
def test_a_padded_vocabulary_and_scaled_rope(ranks, model_of, tmp_path, rope):
    model = tiny.save_model(tmp_path, "qwen3", vocab_size=275, rope_parameters=rope)
    assert_same_step(ranks, configure(model, model_of("llama"), "jsd", "megatron tensor=2"))


@MORE
@pytest.mark.parametrize("layout", ["megatron tensor=2 pipeline=2", "torch context=2"])
def test_adapters_with_their_base_as_teacher(ranks, model_of, layout):
    assert_same_step(ranks, configure(model_of("llama"), model_of("llama"), "jsd", layout, "train.lora={}"))


@MORE
@pytest.mark.parametrize("layout", ["megatron tensor=2 pipeline=2 expert=2", "torch context=2 expert=2"])
def test_router_replay(ranks, model_of, layout):
    options = ["train.activation_checkpointing=true", "train.micro_batch_tokens=20", "optimizer.lr=0.1"]
    config = configure(model_of("qwen3_moe"), None, {"router_replay": "r2"}, layout, *options)
    assert alone(config)[0]["routing_disagreement"] > 0.01
    assert_same_step(ranks, config, 1e-3)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("megatron tensor=2", "megatron pipeline=2"),
        pytest.param("megatron pipeline=2", "torch tensor=2", marks=MORE),
        pytest.param("torch tensor=2", "megatron tensor=2", marks=MORE),
    ],
)
def test_a_checkpoint_of_one_layout_goes_on_in_another(ranks, model_of, before, after, tmp_path):
    learner, state = build(ranks, configure(model_of("llama"), None, {}, before)), RemoteTrainer(ranks)
    learner.update(BATCH, logprob, 1)
    state.stage()
    state.write(tmp_path, 100, 100)
    state.stop_writing()
    norm, expected = learner.update(BATCH, logprob, 2).grad_norm, served(ranks)
    learner = build(ranks, configure(model_of("llama"), None, {}, after))
    assert state.load(tmp_path) is None and learner.update(BATCH, logprob, 2).grad_norm == pytest.approx(norm, rel=1e-4)
    torch.testing.assert_close(served(ranks), expected, atol=1e-5, rtol=0)


@MORE
def test_megatron_in_bf16_keeps_fp32_masters(ranks, model_of, tmp_path):
    config = configure(model_of("qwen3"), None, {}, "megatron tensor=2 pipeline=2", "precision=bf16", "batch.updates=1")
    build(ranks, config).export(tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(config.model), atol=0, rtol=0)
    assert step(ranks, config)["grad_norm"] == pytest.approx(alone(config)[0]["grad_norm"], rel=0.1)
    assert {tensor.dtype for tensor in served(ranks).values()} == {torch.bfloat16}


@MORE
def test_four_stages_sleep_and_wake_twenty_times(ranks, tmp_path):
    config = configure(
        tiny.save_model(tmp_path, "llama", num_hidden_layers=4),
        None,
        {},
        "megatron pipeline=4 offload=true",
        "train.micro_batch_tokens=40",
    )
    learner = build(ranks, config)
    norms = [learner.update(BATCH, logprob, number).grad_norm for number in range(1, 21)]
    learner = build(ranks, config)
    for number, norm in enumerate(norms, 1):
        assert learner.update(BATCH, logprob, number).grad_norm == norm
        ranks.call("sleep")
        # The gradients' buffers are freed, and nothing of them is copied to the host.
        assert ranks.run(lambda it: (bool(it._gradients._away), it._gradients._copies)) == [(True, [])] * 4
        assert links_between(ranks.run(usage)) == 6  # Those of the CPU group, which stays up for control.
        ranks.call("wake")
