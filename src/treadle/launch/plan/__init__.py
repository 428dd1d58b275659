"""A run's plan, before any weight is loaded: for `treadle plan`, and for `train`, which follows it.

`sizes` measures the model and the machine, `memory` estimates each phase, and `search` finds what fits.
"""

import logging
import math
import statistics
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from treadle.config import Config
from treadle.config.roles import TrainConfig
from treadle.errors import InputError
from treadle.launch.checks import check_degrees, check_megatron, check_servers
from treadle.launch.inputs import Inputs, read_inputs
from treadle.launch.plan.memory import Estimate, Work
from treadle.launch.plan.search import nearest, settle
from treadle.launch.plan.sizes import Machine, measure, this_machine
from treadle.runs.recorder import check_trackers

log = logging.getLogger(__name__)

NODE_DEVICES = 8


def make_plan(
    config: Config, device_memory: int | None = None, node_devices: int = NODE_DEVICES, host_memory: int | None = None
) -> dict[str, Any]:
    """With `device_memory` it is for GPUs of that size, and otherwise for this machine."""
    with ExitStack() as stack:  # It holds the files of a model that is a checkpoint, an adapter or an object.
        return _plan(read_inputs(config, stack, here=False), device_memory, node_devices, host_memory)


def _plan(inputs: Inputs, device_memory: int | None, node_devices: int, host_memory: int | None) -> dict[str, Any]:
    config = inputs.config
    for check in (
        lambda: check_servers(config, config.roles),
        lambda: check_megatron(config),
        lambda: check_trackers(config.log.to),
    ):
        try:
            check()
        except InputError as error:
            log.warning(f"It could not start on this machine: {error}")
    if inputs.source.estimates_tokens:
        log.warning(f"{config.model} has no tokenizer, so a token is taken to be three characters.")
    if device_memory:
        machine = Machine(torch.device("cuda"), device_memory, 4 if config.precision == "fp32" else 2, node_devices)
    else:
        machine = this_machine(config.precision, node_devices)
    asked = _estimate(config, inputs, replace(machine, host_memory=host_memory or machine.host_memory))
    estimate = settle(asked)
    fits, on_gpu, host = estimate.fits, asked.on_gpu, asked.machine.host_memory
    others = [] if fits or not on_gpu else nearest(asked, lambda it: check_degrees(it, inputs.source, inputs.scorers))
    return {
        "model": config.model,
        "parameters": estimate.work.model.parameters,
        "trained_parameters": estimate.work.model.trained,
        "device": "gpu" if on_gpu else "cpu",
        "precision": {2: "bf16", 4: "fp32"}[estimate.machine.itemsize]
        if config.precision == "auto"
        else config.precision,
        "runtime": config.launcher,
        "pools": [
            {
                "roles": pool,
                "devices": config.roles[pool[0]].workers,
                "nodes": estimate.nodes(pool),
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
        "settings": settings(estimate.config) | {"micro_batch_tokens": estimate.budget().tokens},
        "cache": _cache(estimate),
        "host_memory": {part: round(size) for part, size in estimate.host.items() if size},
        "host_memory_bytes": host if on_gpu and math.isfinite(host) else None,
        "checkpoint_bytes": estimate.checkpoint,
        "peak_bytes": estimate.peak,
        "device_memory_bytes": estimate.machine.memory,
        "fits": fits,
        "alternatives": [{"overrides": overrides, "peak_bytes": other.peak} for overrides, other in others],
    }


def fit(config: Config, inputs: Inputs, machine: Machine) -> Config:
    """The config with each `auto` of memory decided. It refuses what cannot fit whatever the batch, and else warns."""
    estimate = settle(_estimate(config, inputs, machine))
    advice = "`treadle plan` shows what takes them, and layouts that fit."
    state = sum(estimate.state.values())
    if state > machine.memory:
        raise InputError(
            f"The weights, gradients and optimizer alone take {state / 2**30:.1f} GiB a device, "
            f"and there are {machine.memory / 2**30:.1f}. {advice}"
        )
    needs = {"": (estimate.peak, machine.memory), " of host memory": (sum(estimate.host.values()), machine.host_memory)}
    for kind, (need, have) in needs.items():
        if need > have:
            log.warning(f"This run may need {need / 2**30:.1f} GiB{kind}, and there are {have / 2**30:.1f}. {advice}")
    return estimate.config


def settings(settled: Config) -> dict[str, Any]:
    return {key: getattr(settled.train, key) for key in ("activation_checkpointing", "offload", "compile")}


def _estimate(config: Config, inputs: Inputs, machine: Machine) -> Estimate:
    assert inputs.data.train
    rows = [prompt for source in inputs.data.train.sets for prompt in source.checked]
    prompt = round(statistics.fmean(len(prompt.ids) for prompt in rows))
    model = measure(inputs.source, config.train)
    scorers = {name: model if source is inputs.source else measure(source) for name, source in inputs.scorers.items()}
    scorers |= {name: measure(source) for name, source in inputs.graders.items()}
    for role in config.roles_that("trains")[1:]:
        assert isinstance(role.section, TrainConfig)
        scorers[role.name] = measure(inputs.scorers[role.name], role.section)
    own = [len(it.ids) + sum(one.length for one in it.episodes) for it in rows if it.episodes]
    lengths = (inputs.data.longest, inputs.lengths.expected, round(statistics.fmean(own)) if own else None)
    return Estimate(config, Work(model, scorers, prompt, *lengths), machine)


def _cache(estimate: Estimate) -> dict[str, int] | None:
    if not estimate.engine:
        return None
    tokens, longest = estimate.cache_tokens, estimate.work.longest
    return {"tokens": tokens, "sequences": tokens // longest, "sequence_tokens": longest}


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
        "layout": config.data.layout,
        "step_tokens": estimate.step_tokens,
    }
