"""The trainer on four gloo ranks, against stock transformers and against itself."""

import gc
import os
import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from tests import tiny
from tests.algorithms import naive
from tests.algorithms.test_recipes import step
from tests.trainer.test_equivalence import TEMPERATURE, TURNS, WEIGHTS, relative_error, stock_gradients
from treadle.compat.glibc import glibc
from treadle.config import load_config
from treadle.errors import InputError
from treadle.launch.specs import trainer_spec
from treadle.records import Batch
from treadle.runtime.waiting import wait
from treadle.trainer.client import RemoteScorer, RemoteTrainer
from treadle.trainer.torch import sharding
from treadle.trainer.torch.rank import start_rank

BATCH = Batch(TURNS, {"weight": WEIGHTS})
PR_SET_THP_DISABLE = 41


class Holder:
    """Lets one set of processes serve as many trainers."""

    def build(self, config):
        self.rank = start_rank(trainer_spec(config, 20))

    def gradients(self, batch):
        self.rank.backward(batch, logprob)
        return {name: master.grad.full_tensor() for name, master in self.rank.optimizer.masters.items()}

    def __getattr__(self, name):
        return getattr(vars(self)["rank"], name)


def logprob(scores, _):
    return scores.logprob


@pytest.fixture(scope="module")
def ranks(cluster):
    return cluster.reserve(4).start(Holder, role="train", backend="gloo")


@pytest.fixture
def build(ranks, config, model_of):
    def build(family, *overrides):
        overrides = [f"model={model_of(family)}", "train.devices=4", f"sampling.temperature={TEMPERATURE}", *overrides]
        ranks.call("build", load_config(config | {"rewards": ["f1"]}, overrides))
        return RemoteTrainer(ranks)

    return build


def lopsided_gradients(ranks):
    """With a turn in each micro-batch, the ranks need 9, 5, 1 and none."""
    starts = np.cumsum([0, *(len(turn.ids) for turn in TURNS)])
    ends = [(0, 9), (9, 14), (14, 15), (15, 15)]
    parts = [Batch(TURNS[a:b], {"weight": WEIGHTS[starts[a] : starts[b]]}) for a, b in ends]
    return wait([ranks.send_to(rank, Holder.gradients, part) for rank, part in enumerate(parts)], "gradients")[0]


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("llama", "train.shards=2"),
        ("qwen3_moe", "train.activation_checkpointing=true"),
        ("gpt2", "train.shards=1"),
        ("qwen3_5_text", "train.shards=4"),
        ("openai-gpt", "train.shards=2"),  # It does not declare its layers.
        *(pytest.param(family, "train.shards=4", marks=pytest.mark.slow) for family in tiny.FAMILIES),
    ],
)
def test_uneven_and_empty_ranks_give_stock_gradients(ranks, build, model_of, family, option):
    learner = build(family, option, "train.micro_batch_tokens=1")
    expected, _, theirs = stock_gradients(model_of(family))
    np.testing.assert_allclose(learner.score(TURNS).logprob, expected, atol=1e-4, rtol=0)
    assert relative_error(lopsided_gradients(ranks), theirs) < 1e-4
    norm = torch.cat([gradient.flatten() for gradient in theirs.values()]).norm().item()
    assert learner.update(Batch((), {"weight": WEIGHTS[:0]}), logprob, 1).grad_norm == pytest.approx(norm, rel=1e-4)


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_sliced_is_handed_out_by_rank_0(ranks, build, model_of, tmp_path, caplog):
    folder = shutil.copytree(model_of("qwen3"), tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    stored = tiny.stock(model_of("qwen3")).state_dict()
    torch.save(stored, folder / "pytorch_model.bin")
    build("qwen3", f"model={folder}", "train.lora={}")
    assert "Rank 0 loads all of" in caplog.text
    torch.testing.assert_close(ranks.run(lambda holder: dict(holder.stream()))[-1], dict(stored), atol=0, rtol=0)


def test_a_model_without_layers_is_refused():
    model = torch.nn.Linear(1, 1)
    model._no_split_modules, model.config = ["Missing"], SimpleNamespace(model_type="flat")
    model.base_model = torch.nn.Identity()
    with pytest.raises(InputError, match="flat has no list of layers"):
        sharding._layers(model)


def test_bf16_reduces_in_fp32_and_sends_bf16(ranks, build, model_of):
    build("llama", "precision=bf16")
    ours = lopsided_gradients(ranks)
    assert all(g.dtype == torch.float32 and not g.equal(g.bfloat16().float()) for g in ours.values())
    assert relative_error(ours, stock_gradients(model_of("llama"))[2]) < 0.1
    assert {spec.dtype for spec in ranks.call("specs")[0]} == {torch.bfloat16}


def usage(_):
    gc.collect()
    process = psutil.Process()
    links = [(link.laddr.port, link.raddr.port) for link in process.net_connections("inet") if link.raddr]
    store = int(os.environ["MASTER_PORT"])
    return [link for link in links if store not in link], process.num_fds(), process.memory_info().rss


def without_huge_pages(_):
    """To make them, the kernel fills the heap's holes when it likes, which adds up to 24 MiB that nobody allocated."""
    if libc := glibc():
        assert libc.prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0


def links_between(usages):
    """How many connections join one rank to another, apart from those to the store."""
    links = {link for rank in usages for link in rank[0]}
    return sum((theirs, ours) in links for ours, theirs in links) // 2


@pytest.mark.slow
def test_a_trainer_that_does_not_offload_keeps_its_communicators(ranks, build):
    build("llama", "train.offload=false").update(BATCH, logprob, 1)
    awake = links_between(ranks.run(usage))
    ranks.call("sleep")
    assert links_between(ranks.run(usage)) == awake > 6


@pytest.mark.slow
def test_sleeping_after_each_of_twenty_steps_changes_no_bit_and_leaks_nothing(ranks, build):
    def train(after_each):
        learner = build("llama", "train.shards=2", "algorithm.kl=0.1", "train.offload=true")
        history = [(learner.update(BATCH, logprob, step).grad_norm, after_each()) for step in range(1, 21)]
        return *zip(*history, strict=True), ranks.run(lambda holder: dict(holder.stream()))[0]

    def nap():
        assert links_between(ranks.run(usage)) > 6
        ranks.call("sleep")
        asleep = ranks.run(usage)
        ranks.call("wake")
        return asleep

    ranks.run(without_huge_pages)
    (norms, _, weights), (sleepy_norms, naps, sleepy_weights) = train(lambda: None), train(nap)
    assert sleepy_norms == norms
    torch.testing.assert_close(sleepy_weights, weights, atol=0, rtol=0)
    assert {links_between(asleep) for asleep in naps} == {6}  # Those of the CPU group, which stays up for control.
    for early, late in zip(naps[4], naps[-1], strict=True):
        assert late[1] <= early[1] and late[2] - early[2] < 8 << 20


@pytest.mark.parametrize(
    "recipe", [pytest.param(it, marks=() if it == "jsd" else pytest.mark.slow) for it in naive.RECIPES]
)
def test_each_recipe_gives_its_naive_loss_and_gradients(ranks, model_of, recipe):
    config = naive.configure(model_of("llama"), model_of("qwen3"), recipe, "train.devices=4", "train.shards=2")
    ranks.call("build", config)
    ranks.run(lambda holder: naive.watch(holder.rank) and None)
    frozen = (RemoteScorer(ranks, name) for name in ("reference", "teacher"))
    metrics = naive.real_step(config, RemoteTrainer(ranks), *frozen)
    naive.assert_equals_naive(config, metrics, ranks.run(lambda holder: holder.seen)[0])


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_adapters_and_their_base_as_teacher_give_what_one_rank_does(ranks, model_of, precision, tolerance):
    folder = model_of("llama")
    config = naive.configure(folder, folder, "jsd", "train.lora={}", f"precision={precision}")
    ranks.call("build", config)
    ranks.run(lambda holder: naive.watch(holder.rank) and None)
    naive.real_step(config, RemoteTrainer(ranks), None, RemoteScorer(ranks, "teacher"))
    assert relative_error(ranks.run(lambda holder: holder.seen)[0][-1], step(config)[1][-1]) < tolerance
