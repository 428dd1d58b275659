"""A run's plan, for `treadle plan` and for the check that `train` makes first."""

import logging
import statistics
from contextlib import ExitStack
from typing import Any

import torch

from treadle.config import Config
from treadle.devices.accelerator import pick_device, pick_dtype, total_memory
from treadle.errors import InputError
from treadle.launch.degrees import check_degrees, check_megatron
from treadle.launch.inputs import Inputs, read_inputs
from treadle.launch.plan.layouts import nearest
from treadle.launch.plan.memory import Estimate, Machine, Work
from treadle.launch.plan.sizes import measure
from treadle.launch.servers import check_servers
from treadle.runs.trackers import check_trackers

log = logging.getLogger(__name__)

NODE_DEVICES = 8


def make_plan(config: Config, device_memory: int | None = None, node_devices: int = NODE_DEVICES) -> dict[str, Any]:
    """With `device_memory` it is for GPUs of that size, and otherwise for this machine."""
    with ExitStack() as stack:
        inputs = read_inputs(config, stack, here=False)
    for check in (check_servers, check_megatron, check_trackers):
        try:
            check(config)
        except InputError as error:
            log.warning(f"It could not start on this machine: {error}")
    if getattr(inputs.source.config, "quantization_config", None):
        log.warning(f"{config.model} is quantised, and cannot be trained. This plan is for its unquantised release.")
    if inputs.source.estimates_tokens:
        log.warning(f"{config.model} has no tokenizer, so a token is taken to be three characters.")
    estimate = _estimate(config, inputs, device_memory, node_devices)
    fits, on_gpu = estimate.peak <= estimate.machine.memory, estimate.machine.device.type == "cuda"
    others = (
        [] if fits or not on_gpu else nearest(estimate, lambda it: check_degrees(it, inputs.source, inputs.teacher))
    )
    return {
        "model": config.model,
        "parameters": estimate.work.model.parameters,
        "trained_parameters": estimate.work.model.trained,
        "device": "gpu" if on_gpu else "cpu",
        "precision": "bf16" if estimate.machine.itemsize == 2 else "fp32",
        "runtime": "ray" if config.on_ray else "embedded",
        "pools": [
            {
                "roles": pool,
                "devices": config.roles[pool[0]].workers,
                "nodes": estimate.nodes(pool[0]),
                "peak_bytes": peak,
            }
            for pool, peak in estimate.pools.items()
        ],
        "batch": _batch(config, inputs, estimate),
        "memory": {
            role: {
                phase: {part: round(size) for part, size in parts.items() if size} for phase, parts in phases.items()
            }
            for role, phases in estimate.roles.items()
        },
        "checkpoint_bytes": estimate.checkpoint,
        "peak_bytes": estimate.peak,
        "device_memory_bytes": estimate.machine.memory,
        "fits": fits,
        "alternatives": [{"overrides": overrides, "peak_bytes": other.peak} for overrides, other in others],
    }


def check_memory(config: Config, inputs: Inputs) -> None:
    """Refuses what cannot fit whatever the batch. Of the rest it only warns, since that is an estimate."""
    if config.on_ray and config.joins_a_cluster:  # This machine says nothing of the others.
        return
    estimate = _estimate(
        config, inputs, None, max(torch.cuda.device_count(), 1) if torch.cuda.is_available() else config.devices
    )
    parts, memory = estimate.roles["train"]["training"], estimate.machine.memory
    advice = f"and there are {memory / 2**30:.1f}. `treadle plan` shows what takes them, and layouts that fit."
    if (state := sum(parts[name] for name in ("weights", "optimizer", "gradients"))) > memory:
        raise InputError(f"The weights, gradients and optimizer alone take {state / 2**30:.1f} GiB a device, {advice}")
    if estimate.peak > memory:
        log.warning(f"This run may need {estimate.peak / 2**30:.1f} GiB, {advice}")


def _estimate(config: Config, inputs: Inputs, device_memory: int | None, node_devices: int) -> Estimate:
    if device_memory:
        machine = Machine(torch.device("cuda"), device_memory, 4 if config.precision == "fp32" else 2, node_devices)
    else:
        device = pick_device()
        machine = Machine(device, total_memory(device), pick_dtype(config.precision, device).itemsize, node_devices)
    prompt = round(statistics.fmean(len(prompt.ids) for prompt in inputs.data.sets[0]))
    teacher = measure(inputs.teacher) if inputs.teacher else None
    work = Work(measure(inputs.source, config.train.lora), teacher, prompt, inputs.data.longest)
    return Estimate(config, work, machine)


def _batch(config: Config, inputs: Inputs, estimate: Estimate) -> dict[str, Any]:
    batch, train, rows = config.batch, config.train, len(inputs.data.train or ())
    return {
        **batch.model_dump(),
        "completions": batch.prompts * batch.samples,
        "data_parallel": train.devices // train.span // train.pipeline,
        "steps": inputs.data.steps,
        "rows": rows,
        "epochs": inputs.data.steps * batch.prompts / rows,
        "prompt_tokens": estimate.work.prompt,
        "max_tokens": config.sampling.max_tokens,
    }
