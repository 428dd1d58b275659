"""The checks: first those of one device, then those that need several processes. `CHECKS` has their order."""

import asyncio
import functools
import importlib.util
import pickle
import platform
import random
import subprocess
import sys
from contextlib import closing
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from treadle.accelerator import matmul
from treadle.accelerator.choice import use_triton
from treadle.accelerator.device import allocated_memory, gpu_count, gpu_name, pick_device, pick_dtype, total_memory
from treadle.accelerator.transfers import Offload
from treadle.config import load_config
from treadle.config.roles import RolloutConfig
from treadle.doctor import images
from treadle.doctor.grammar import constrained
from treadle.doctor.models import FAMILIES, random_ids, stock_logprobs, stock_model, tiny_model, tiny_run
from treadle.doctor.runner import Check, Failed, Skipped, within
from treadle.doctor.speculation import speculative
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.launch import train
from treadle.launch.specs import trainer_spec
from treadle.model.loading import find_model, load_policy
from treadle.model.quantize import Codec
from treadle.records import Batch, Request, Turn
from treadle.runtime.ray import Cluster
from treadle.runtime.workers import WorkerGroup
from treadle.system.threads import Background
from treadle.trainer.torch.rank import TrainerRank
from treadle.weight_sync.buckets import Spec, WeightSlice
from treadle.weight_sync.channels import Shared, TransferSettings
from treadle.weight_sync.delta import Baseline, Positions, decode, encode

TEMPERATURE = 0.8


def machine(folder: Path) -> str:
    device = pick_device()
    if device.type == "cpu" and gpu_count():
        raise Failed(f"there is a GPU, but torch {torch.__version__} cannot use it. See that its CUDA suits the driver")
    name = "no GPU" if device.type == "cpu" else f"{gpu_count()} x {gpu_name()}"
    versions = ", ".join(f"{library} {metadata.version(library)}" for library in ("treadle", "torch", "transformers"))
    kernels = f"Triton {metadata.version('triton')}" if use_triton(device, torch.float32) else "no Triton kernels"
    return f"{name}, {total_memory(device) / 2**30:.0f} GiB; Python {platform.python_version()}, {versions}; {kernels}"


def gpu() -> torch.device:
    device = pick_device()
    if device.type == "cpu":
        raise Skipped("there is no GPU")
    return device


def _dtype(precision: str) -> torch.dtype:
    device = pick_device()
    if (
        precision == "bf16"
        and pick_dtype("auto", device) != torch.bfloat16
        and (device.type != "cpu" or use_triton(device, torch.float32))
    ):
        raise Skipped("this GPU has no bf16" if device.type != "cpu" else "Triton's interpreter has no bf16")
    return pick_dtype(precision, device)


def cpu_matmul(folder: Path) -> str:
    if pick_device().type != "cpu":
        raise Skipped("matmuls run on the GPU")
    x, weight = torch.randn(9, 64), torch.randn(96, 64)
    with matmul.Packed(1 << 20).in_use():
        packed = matmul.product(x, weight)
    error = max((it - F.linear(x, weight)).abs().max().item() for it in (packed, matmul.product(x, weight)))
    return within(f"with the library `{matmul.choice()}`, the error", error, 1e-4)


def decoding(family: str, precision: str, folder: Path) -> str:
    """Check the engine against transformers, on groups whose samples end one by one. Then again, as after an update."""
    dtype = _dtype(precision)
    model = tiny_model(folder, family)
    rng = random.Random(0)
    prompts = [random_ids(rng, 9)] * 2 + [random_ids(rng, 1)] + [random_ids(rng, 70)] * 2
    requests = [Request(str(n), prompt, n, 1 + n, TEMPERATURE) for n, prompt in enumerate(prompts)]

    async def sample_twice() -> list[Turn]:
        first = await asyncio.gather(*map(engine.generate, requests))
        await engine.serve(0)
        if first != await asyncio.gather(*map(engine.generate, requests)):
            raise Failed("the same requests gave other samples the second time")
        return first

    with closing(Background()) as background:
        policy = load_policy(find_model(model), dtype, pick_device())
        engine = BuiltinEngine(policy, str, RolloutConfig(max_running=8), 128, background)
        turns = background.run(sample_twice())
    stock = stock_model(model).requires_grad_(False)
    expected = torch.cat([stock_logprobs(stock, turn.context, turn.ids, TEMPERATURE) for turn in turns])
    gaps = (torch.tensor([logprob for turn in turns for logprob in turn.logprobs]) - expected).abs()
    if precision == "fp32":
        return within("the largest gap to transformers", gaps.max().item(), 1e-3)
    return within("the median gap to transformers in fp32", gaps.median().item(), 0.05)


def gradients(family: str, precision: str, folder: Path, settings: tuple[str, ...] = ()) -> str:
    _dtype(precision)
    model, rng = tiny_model(folder, family), random.Random(0)
    prompts = [random_ids(rng, 70)] * 4 + [random_ids(rng, 9)] * 2
    turns = tuple(Turn(prompt, random_ids(rng, 3 + 5 * n), (), (), "stop") for n, prompt in enumerate(prompts))
    weights = np.random.default_rng(0).normal(size=sum(len(turn.ids) for turn in turns)).astype(np.float32)
    overrides = [f"model={model}", f"precision={precision}", f"sampling.temperature={TEMPERATURE}", *settings]
    config = load_config(tiny_run(folder, "unused"), ["train.micro_batch_tokens=140", *overrides])

    def ours() -> dict[str, Tensor]:
        rank = TrainerRank(trainer_spec(config, steps=1))
        rank.backward(Batch(turns, {"weight": weights}), lambda scores, _: scores.logprob)
        return {name: it.grad.cpu() for name, it in rank.optimizer.masters.items() if it.grad is not None}

    stock = stock_model(model)
    logprobs = torch.cat([stock_logprobs(stock, turn.context, turn.ids, TEMPERATURE) for turn in turns])
    (logprobs * torch.from_numpy(weights)).sum().backward()
    theirs = {name: parameter.grad for name, parameter in stock.named_parameters()}
    first, second, expected = (torch.cat([it[name].flatten() for name in theirs]) for it in (ours(), ours(), theirs))
    if not torch.equal(first, second):
        raise Failed("the same batch gave another gradient the second time")
    # In bf16, rounding alone can send a token to another expert.
    bf16_limit = 0.3 if "num_experts_per_tok" in vars(stock.config) else 0.1
    error = ((first - expected).norm() / expected.norm()).item()
    return within("the relative error against transformers", error, 1e-3 if precision == "fp32" else bf16_limit)


def image_inputs(family: str, folder: Path) -> str:
    return within("the largest gap to transformers", images.largest_gap(family, folder), 1e-3)


def compiled(folder: Path) -> str:
    precision = "bf16" if pick_dtype("auto", gpu()) == torch.bfloat16 else "fp32"
    return gradients("qwen3", precision, folder, ("train.compile=true", "train.activation_checkpointing=true"))


def half_precision(folder: Path) -> str:
    """fp16, whose loss is scaled, against fp32."""
    gpu()
    ours, exact = (train(tiny_run(folder, it), [f"precision={it}", "steps=1"]).metrics[0] for it in ("fp16", "fp32"))
    gap = within("the gap between engine and trainer", ours["logprob_gap"], 0.01)
    error = abs(ours["grad_norm"] / exact["grad_norm"] - 1)
    return f"{gap}, and {within('the relative error of the norm of the gradient', error, 0.2)}"


def quantized(bits: int, folder: Path) -> str:
    """The device's decoding against the CPU's, and then a run whose engine and trainer must agree."""
    if not all(map(importlib.util.find_spec, ("bitsandbytes", "peft"))):
        raise Skipped("it needs Treadle's `quantize` extra")
    device = pick_device()
    if device.type == "cpu" and use_triton(device, torch.float32):
        raise Skipped("Triton's interpreter would take too long")
    weight = torch.randn(96, 128, generator=torch.Generator().manual_seed(0)).to(pick_dtype("auto", device))
    codec = Codec(weight, bits)
    stored = codec.encode(weight)
    decoded = codec(stored.to(device)).cpu().float()
    within("the difference from the CPU's decoding", ((decoded - codec(stored)).norm() / decoded.norm()).item(), 0.005)
    error = ((decoded - weight).norm() / decoded.norm()).item()
    rounding = within("a weight's relative error", error, 0.1 if bits == 4 else 0.01)
    settings = ["train.lora={}", f"train.quantize={bits}", "steps=2", "precision=fp32", "checkpoint.keep=0"]
    lines = train(tiny_run(folder, f"quantized-{bits}"), settings).metrics
    gap = within("the gap between engine and trainer", max(line["logprob_gap"] for line in lines), 1e-3)
    return f"{rounding}, and {gap}"


def offload(folder: Path) -> str:
    tensors = [torch.randn(size, device=gpu()) for size in (3, 5 << 20, 1001)]
    expected = [tensor.cpu() for tensor in tensors]
    away = Offload(keep=True)
    before = allocated_memory()
    away.release(tensors)
    freed = before - allocated_memory()
    away.restore()
    if freed < sum(tensor.nbytes for tensor in tensors):
        raise Failed(f"only {freed} bytes were freed")
    if not all(torch.equal(tensor.cpu(), it) for tensor, it in zip(tensors, expected, strict=True)):
        raise Failed("a tensor came back changed")
    return f"{freed >> 20} MiB left the device and came back unchanged"


def whole_run(folder: Path) -> str:
    device = pick_device()
    if device.type == "cpu" and use_triton(device, torch.float32):
        raise Skipped("Triton's interpreter would take too long")
    unbroken = train(tiny_run(folder, "unbroken"), ["steps=16", "checkpoint.keep=0"])
    train(tiny_run(folder, "resumed"), ["steps=13", "train.offload=true"])
    resumed = train(tiny_run(folder, "resumed"), ["steps=16", "train.offload=true"])
    before, after = unbroken.metrics[0]["reward"], unbroken.metrics[-1]["reward"]
    if not after > before + 0.2:
        raise Failed(f"the reward went from {before:.2f} to only {after:.2f}")
    if len({(run.model_dir / "model.safetensors").read_bytes() for run in (unbroken, resumed)}) > 1:
        raise Failed("a resumed run ended with other weights than an unbroken one")
    return f"the reward went from {before:.2f} to {after:.2f}, and a resumed run ended bit-identical"


SECONDS = 120  # For one collective or call.
_READER = """
import pickle, sys
rebuild, arguments = pickle.load(sys.stdin.buffer)
print(rebuild(*arguments).sum().item())
"""


def cuda_ipc(folder: Path) -> str:
    """As a colocated engine reads the trainer's buckets."""
    if gpu().type != "cuda":
        raise Skipped("this device shares its weights through host memory")
    channel = Shared(TransferSettings("shared", 1 << 20, folder, SECONDS), gpu())
    ticket = pickle.dumps(channel.offer())
    channel.buffer(0).fill_(1)
    channel.buffer(1).fill_(2)
    channel.send(1, 1 << 20)
    read = subprocess.run([sys.executable, "-c", _READER], input=ticket, capture_output=True, timeout=SECONDS)
    if read.stdout.split() != [b"%d" % (3 << 20)]:
        raise Failed(f"another process could not read the buffer\n{(read.stdout + read.stderr).decode()[-1000:]}")
    return "another process read the buffer"


def split_engine(folder: Path) -> str:
    """Its graphs hold NCCL's kernels too."""
    _devices(2)
    return _run_on_ray(folder, "split", 2, ["rollout.tensor=2"])


def megatron_pipeline(folder: Path) -> str:
    _devices(2)
    if importlib.util.find_spec("megatron") is None:
        raise Skipped("it needs Treadle's `megatron` extra")
    layout = ["train.backend=megatron", "train.pipeline=2", "train.micro_batch_tokens=64", "train.offload=true"]
    return _run_on_ray(folder, "megatron", 2, layout)


def _devices(least: int) -> int:
    if (count := gpu_count()) < least:
        raise Skipped(f"it needs {least} GPUs, and there {'is 1' if count == 1 else f'are {count}'}")
    if importlib.util.find_spec("ray") is None:
        raise Skipped("it needs Treadle's `ray` extra")
    return count


def _exchange(_: None) -> list[float]:
    """A sum over all ranks, then a pipeline's exchange, in which each rank sends before it receives."""
    rank, size, device = dist.get_rank(), dist.get_world_size(), pick_device()
    total, sent, received = (torch.full((1 << 22,), float(rank), device=device) for _ in range(3))
    dist.all_reduce(total)
    both = [dist.P2POp(dist.isend, sent, (rank + 1) % size), dist.P2POp(dist.irecv, received, (rank - 1) % size)]
    for work in dist.batch_isend_irecv(both):
        work.wait()
    return [total[-1].item(), received[-1].item()]


def _count_ranks(nccl: dist.ProcessGroup | None) -> float:
    total = torch.ones(1, device=pick_device() if nccl else "cpu")
    dist.all_reduce(total, group=nccl)
    return total.item()


def _check_nccl_beside_gloo(group: WorkerGroup[Any]) -> None:
    """Each worker is a group that names NCCL."""
    counts = group.run(_count_ranks)
    group.sleep()
    counts += group.run(lambda _: _count_ranks(None))
    group.wake()
    counts += group.run(_count_ranks)
    if set(counts) != {group.size}:
        raise Failed(f"on NCCL, on gloo while that slept and on NCCL again, {group.size} ranks counted {counts}")


def collectives(folder: Path) -> str:
    size = _devices(2)
    expected = [[sum(range(size)), (rank - 1) % size] for rank in range(size)]
    with Cluster("local") as cluster:
        group = cluster.reserve(size).start(type(None), timeout=SECONDS)
        before = group.run(_exchange)
        group.sleep()
        group.wake()
        if not before == (after := group.run(_exchange)) == expected:
            raise Failed(f"the ranks got {before} before they slept and {after} after, in place of {expected}")
        group.close()
        if pick_device().type == "cuda":
            nccl = functools.partial(dist.new_group, backend="nccl")
            _check_nccl_beside_gloo(group.pool.start(nccl, backend="gloo", timeout=SECONDS))
    return f"{size} ranks agree, before and after their communicators sleep"


def weight_sync(colocated: bool, folder: Path) -> str:
    size = min(_devices(2), 4)
    if colocated:
        return _run_on_ray(folder, "colocated", size, ["train.offload=true", "rollout.sleep_level=2"])
    return _run_on_ray(folder, "apart", size // 2, ["colocate=[]"])


def delta_sync(folder: Path) -> str:
    """Changes are found, encoded and applied on the device, against a plain cast."""
    device, shape = pick_device(), (300, 1000)
    masters = torch.randn(shape, device=device) / 50
    held, specs = masters.bfloat16(), [Spec("weight", shape, torch.bfloat16)]
    baseline, targets = (
        Baseline(specs, [("weight", WeightSlice.whole(masters))], device),
        {"weight": WeightSlice.whole(held)},
    )
    baseline.reset()
    masters += 1e-6
    delta, positions = baseline.advance(), Positions(specs)
    assert delta is not None
    for data, layout in map(encode, baseline.gather(delta, 1000, everywhere=False)):
        positions.apply(decode(data, **layout), targets)
    on_host = positions.checksum_of({"weight": WeightSlice.whole(held.cpu())}, torch.device("cpu"))
    if not held.equal(masters.bfloat16()) or delta.checksum != on_host:
        raise Failed("the changes did not give the new weights and their checksum")
    return f"{sum(delta.counts)} changes gave the new weights bit for bit"


def _run_on_ray(folder: Path, name: str, each: int, layout: list[str]) -> str:
    """Every sync is checksummed. An engine with stale weights would also show in the gap."""
    layout = [
        *layout,
        f"train.devices={each}",
        f"rollout.devices={each}",
        "ray.address=local",
        f"ray.timeout={SECONDS}",
    ]
    lines = train(tiny_run(folder, name), [*layout, "steps=3", "precision=fp32", "recovery.restarts=0"]).metrics
    return within("the gap between engines and trainer", max(line["logprob_gap"] for line in lines), 1e-3)


CHECKS: dict[str, Check] = {
    "machine": machine,
    "CPU matmul": cpu_matmul,
    **{
        f"{check.__name__} of {family} in {precision}": partial(check, family, precision)
        for check in (decoding, gradients)
        for precision in ("bf16", "fp32")
        for family in FAMILIES
    },
    **{f"images in {family}": partial(image_inputs, family) for family in images.FAMILIES},
    "constrained decoding": constrained,
    "speculative decoding": speculative,
    "compiled layers": compiled,
    "a step in fp16": half_precision,
    **{f"a base in {bits} bits": partial(quantized, bits) for bits in (4, 8)},
    "offload": offload,
    "a whole run": whole_run,
    "CUDA IPC": cuda_ipc,
    "NCCL and sleep": collectives,
    "weight sync, colocated": partial(weight_sync, True),
    "weight sync, apart": partial(weight_sync, False),
    "delta sync": delta_sync,
    "tensor-parallel decoding": split_engine,
    "Megatron's pipeline": megatron_pipeline,
}
