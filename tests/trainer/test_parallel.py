"""Each layout of each back end on four gloo ranks, against stock transformers and against one process."""

import asyncio
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests import tiny, tiny_vision
from tests.algorithms import naive
from tests.launch.test_train import weights
from tests.model.test_vision import batch_of
from tests.trainer.test_equivalence import TURNS
from tests.trainer.test_sharded import BATCH, Holder, links_between, logprob, usage
from tests.weight_sync import direct
from treadle.engines.replica import BuiltinReplica
from treadle.errors import InputError
from treadle.launch.inputs import Lengths
from treadle.launch.specs import engine_spec, trainer_spec
from treadle.runtime.process_groups import World
from treadle.runtime.waiting import wait
from treadle.trainer.client import RemoteScorer, RemoteTrainer
from treadle.trainer.megatron import start
from treadle.trainer.rank import Rank
from treadle.trainer.torch.rank import TrainerRank, start_rank
from treadle.weight_sync.channels import Receipt, TransferSettings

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


def in_this_process(config):
    single = {"devices": 1, "backend": "torch", "tensor": 1, "pipeline": 1, "context": 1, "expert": 1}
    return TrainerRank(trainer_spec(config.model_copy(update={"train": config.train.model_copy(update=single)}), 20))


def alone(config):
    """The same step in this process: its metrics, and the weights afterwards."""
    rank = in_this_process(config)
    return naive.real_step(config, rank, rank.frozen.get("reference"), rank.frozen.get("teacher")), dict(rank.stream())


def assert_same_step(ranks, config, tolerance=1e-4):
    (expected, after), metrics = alone(config), step(ranks, config)
    assert metrics == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
    torch.testing.assert_close(served(ranks), after, atol=tolerance, rtol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "megatron tensor=2 pipeline=2"),
        pytest.param("qwen3_moe", "megatron expert=2 pipeline=2", marks=MORE),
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
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", "megatron tensor=2 pipeline=2 expert=2"),
        ("qwen3_moe", "torch context=2 expert=2"),
        ("qwen3_next", "megatron tensor=2 pipeline=2 expert=2"),
    ],
)
def test_router_replay(ranks, model_of, family, layout):
    options = ["train.activation_checkpointing=true", "train.micro_batch_tokens=20", "optimizer.lr=0.1"]
    config = configure(model_of(family), None, {"router_replay": "r2"}, layout, *options)
    assert alone(config)[0]["routing_disagreement"] > 0.01
    assert_same_step(ranks, config, 1e-3)


@MORE
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("megatron tensor=2", "megatron pipeline=2"),
        ("megatron pipeline=2", "torch tensor=2"),
        ("torch tensor=2", "megatron tensor=2"),
    ],
)
def test_a_checkpoint_of_one_layout_goes_on_in_another(ranks, model_of, before, after, tmp_path):
    assert_resumes(ranks, model_of("llama"), BATCH, before, after, tmp_path)


def assert_resumes(ranks, model, batch, before, after, folder):
    learner, state = build(ranks, configure(model, None, {}, before)), RemoteTrainer(ranks)
    learner.update(batch, logprob, 1)
    state.stage()
    state.write(folder, 100, 100)
    state.stop_writing()
    norm, expected = learner.update(batch, logprob, 2).grad_norm, served(ranks)
    learner = build(ranks, configure(model, None, {}, after))
    assert state.load(folder) is None and learner.update(batch, logprob, 2).grad_norm == pytest.approx(norm, rel=1e-4)
    torch.testing.assert_close(served(ranks), expected, atol=1e-5, rtol=0)


@MORE
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", "torch tensor=2 expert=2 shards=2"),
        ("llama", "torch shards=2"),
        ("qwen3_moe", "megatron tensor=2 expert=2"),
        ("llama", "megatron pipeline=2"),
        ("llama", "megatron tensor=2 pipeline=2 lora.rank=1"),
    ],
)
def test_the_ranks_changes_give_an_engine_the_served_weights_bit_for_bit(ranks, model_of, family, layout, tmp_path):
    config = configure(model_of(family), None, {}, layout, "precision=bf16", "optimizer.lr=3e-5")
    learner, replica = build(ranks, config), BuiltinReplica(engine_spec(config, "rollout", Lengths(64, 64), True))
    specs = ranks.call("specs", not config.train.lora)[0]
    settings = TransferSettings("disk", 4096, tmp_path, 60, delta=True, adapters=config.train.lora).fitted(specs)
    tickets = wait([ranks.send_to(rank, Rank.offer, settings, int(rank == 0)) for rank in range(4)], "offer")
    replica.accept(specs, settings, tickets[0], 1, 2)
    sent = []
    for version in (0, 1, 2):
        sending = ranks.send(Rank.send, version == 0)
        assert asyncio.run(replica.receive()) == Receipt() == asyncio.run(replica.commit(version))
        sent.append(wait(sending, "send")[0].sent)
        expected = {name: tensor.bfloat16() for name, tensor in served(ranks).items()}
        torch.testing.assert_close(direct.weights_of(replica), expected, atol=0, rtol=0)
        learner.update(BATCH, logprob, version + 1)
    assert min(sent) > 0 and max(sent[1:]) < sent[0] / 3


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


def assert_same_updates(ranks, config, folder):
    """Against stock transformers before any update, and against one process after two. Some rows have images."""
    learner, rank = build(ranks, config), in_this_process(config)
    oracle = tiny_vision if rank.policy.vision else tiny
    batch, stock = batch_of(config.model) if rank.policy.vision else BATCH, oracle.stock(config.model)
    learner.export(folder)
    for found in (served(ranks), weights(folder)):
        torch.testing.assert_close(found, weights(config.model), atol=0, rtol=0)
    expected = torch.cat([oracle.stock_logprobs(stock, it.context, it.ids, naive.TEMPERATURE) for it in batch.turns])
    np.testing.assert_allclose(learner.score(batch.turns).logprob, expected.detach(), atol=1e-4, rtol=0)
    for number in (1, 2):  # An adapter's first factor has no gradient until the second.
        ours, theirs = (it.update(batch, logprob, number).grad_norm for it in (learner, rank))
        assert ours == pytest.approx(theirs, rel=1e-3)
    torch.testing.assert_close(served(ranks), dict(rank.stream()), atol=2e-4, rtol=0)


@MORE
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_5", "tensor=2 lora={}"),
        ("idefics3", "tensor=2 pipeline=2"),
        ("idefics3", "context=2 lora={}"),
        ("qwen2_5_vl", "tensor=2 context=2"),
        ("qwen2_5_vl", "tensor=2 pipeline=2 lora={}"),
        ("qwen3_vl", "tensor=2 context=2 activation_checkpointing=true"),
        ("qwen3_vl", "pipeline=2 lora={} offload=true"),
        ("qwen3_5", "tensor=1"),
        ("qwen3_5", "tensor=2 pipeline=2 activation_checkpointing=true"),
        ("qwen3_5_moe", "tensor=2 expert=2"),
        ("qwen3_5_moe", "tensor=2 pipeline=2 expert=2 lora={}"),
        ("qwen3_moe", "tensor=2"),
        ("qwen3_5_text", "tensor=2"),
        ("qwen3_5_moe_text", "pipeline=2 expert=2"),
        ("qwen3_next", "tensor=2 expert=4"),
        ("qwen3_next", "tensor=2 lora={}"),
    ],
)
def test_images_and_linear_attention_on_megatron(ranks, model_of, family, layout, tmp_path):
    config = configure(model_of(family), None, {}, f"megatron {layout} micro_batch_tokens=50")
    assert_same_updates(ranks, config, tmp_path)


_TEXT, _TOWER = tiny_vision.SHAPES["qwen3_vl"]
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_HYBRID, _HYBRID_TOWER = tiny_vision.SHAPES["qwen3_5"]


@MORE
@pytest.mark.parametrize(
    ("family", "text", "tower"),
    [
        pytest.param("qwen3_vl", _TEXT, _TOWER | {"deepstack_visual_indexes": [0, 1]}, id="deepstack in two stages"),
        pytest.param(
            "qwen2_vl", _TEXT, {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
        ),
        pytest.param(
            "qwen3_5",
            _HYBRID | {"rope_parameters": _HYBRID["rope_parameters"] | _YARN, "tie_word_embeddings": True},
            _HYBRID_TOWER,
            id="YaRN on part of a head",
        ),
    ],
)
def test_other_shapes_of_vision_language_models(ranks, family, text, tower, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny_vision.SHAPES, family, (text, tower))
    model = tiny_vision.save_model(tmp_path / "model", family)
    assert_same_updates(ranks, configure(model, None, {}, "megatron tensor=2 pipeline=2"), tmp_path)


@MORE
def test_experts_that_are_stored_fused(ranks, model_of, tmp_path):
    model = shutil.copytree(model_of("qwen3_5_moe"), tmp_path / "model")
    tiny_vision.stock(model_of("qwen3_5_moe")).save_pretrained(model, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in weights(model))
    assert_same_updates(ranks, configure(str(model), None, {}, "megatron expert=2"), tmp_path)


@MORE
def test_a_text_model_saved_under_the_whole_models_names(ranks, tmp_path):
    model = tiny_vision.save_model(tmp_path / "model", "qwen3_5")
    text = {name: tensor.clone() for name, tensor in weights(model).items() if "visual" not in name}
    save_file(text, f"{model}/model.safetensors", {"format": "pt"})
    assert_same_updates(ranks, configure(model, None, {}, "megatron tensor=2 lora={}"), tmp_path)


@MORE
@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        ("qwen2_5_vl", "megatron tensor=2 pipeline=2", "torch"),
        ("qwen2_5_vl", "torch", "megatron context=2 pipeline=2"),
        ("qwen3_5_moe", "megatron tensor=2 expert=2", "torch"),
        ("qwen3_5_moe", "torch", "megatron tensor=2 pipeline=2"),
        ("qwen3_5", "torch lora={}", "megatron tensor=2 lora={}"),
    ],
)
def test_a_vision_language_checkpoint_goes_on_in_the_other_back_end(ranks, model_of, family, before, after, tmp_path):
    assert_resumes(ranks, model_of(family), batch_of(model_of(family)), before, after, tmp_path)


@MORE
def test_on_megatron_a_teacher_has_its_own_tower_or_refuses_images(ranks, model_of, tmp_path):
    teacher = tiny_vision.save_model(tmp_path, "qwen3_vl", seed=1)
    turns, stock = tiny_vision.turns(teacher), tiny_vision.stock(teacher)
    expected = torch.cat([tiny_vision.stock_logprobs(stock, it.context, it.ids, naive.TEMPERATURE) for it in turns])
    build(ranks, configure(model_of("qwen3_5"), teacher, "top_k", "megatron tensor=2 pipeline=2"))
    np.testing.assert_allclose(RemoteScorer(ranks, "teacher").score(turns).logprob, expected.detach(), atol=1e-4)
    build(ranks, configure(model_of("qwen3_5"), model_of("qwen3"), "top_k", "megatron tensor=2 pipeline=2"))

    def refusal(holder):
        with pytest.raises(InputError) as caught:
            holder.score(turns, role="teacher")
        return str(caught.value)

    assert all("reads no images" in it for it in ranks.run(refusal))
