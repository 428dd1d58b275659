"""Finds what fits in memory: first the values of a config's `auto`s, and failing that the nearest other layouts.

It reads a machine's size, never what is free. Nothing that it chooses changes what the run computes.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from treadle.accelerator.device import usable_memory
from treadle.accelerator.rehearsal import rehearsing
from treadle.config import Config, load_config
from treadle.config.roles import WHOLE_ENGINE_SHARE
from treadle.errors import InputError
from treadle.launch.plan.memory import Estimate
from treadle.trainer.backend import MIN_TOKENS

# Parameters times tokens, in one device's part of a step. Below this, an update takes a fraction of a second.
WORTH_COMPILING = 2e13
ROOMY = 0.8  # A cache of this share of the largest that can be had is not worth slowing the update for.


def settle(asked: Estimate) -> Estimate:
    """The fastest settings that fit and leave the engine its room, or else those that come nearest to fitting."""
    compiling = {"train.compile": _compiles(asked)}
    options = [_filled(asked.updated(saving | compiling)) for saving in _savings(asked)]
    room = usable_memory(asked.machine.memory) if asked.on_gpu else asked.machine.memory
    fitting = [option for option in options if option.peak <= room and option.host_fits]
    if not fitting:
        return min(options, key=lambda option: (not option.fits, option.peak))
    enough = min(asked.wanted_cache_tokens, ROOMY * max(option.cache_tokens for option in fitting))
    return next(option for option in fitting if option.cache_tokens >= enough)


def could_fit(asked: Estimate) -> bool:
    """Whether the devices hold the most frugal choice of all. That is much quicker than settling."""
    cache = _caching(asked, asked.work.context) if _cache_is_open(asked) else {}
    smallest = {"train.micro_batch_tokens": MIN_TOKENS} if asked.config.train.micro_batch_tokens == "auto" else {}
    return asked.updated({**_savings(asked)[-1], **smallest, **cache}).peak <= asked.machine.memory


def _savings(asked: Estimate) -> list[dict[str, bool]]:
    """From the fastest on. Offloading costs two copies an update, and recomputing a third more of all its work."""
    config, train = asked.config, asked.config.train
    recompute = [False, True] if asked.work.model.has_layers or train.backend == "megatron" else [False]
    # A CPU has nowhere to offload to, but may rehearse it.
    offload = [False, True] if asked.on_gpu else [rehearsing()]
    if _never_sleep(config):
        offload = [False]
    return [
        {"train.activation_checkpointing": recomputes, "train.offload": offloads}
        for recomputes in (recompute if train.activation_checkpointing == "auto" else [train.activation_checkpointing])
        for offloads in (offload if train.offload == "auto" else [train.offload])
    ]


def _compiles(asked: Estimate) -> bool:
    train, model = asked.config.train, asked.work.model
    if train.compile != "auto":
        return train.compile
    # Among experts, other rounding means other routing, so the comparison with an eager layer could not be trusted.
    plain = train.backend == "torch" and train.tensor == 1 and not model.experts and not train.quantize
    large = model.parameters * asked.step_tokens / train.devices >= WORTH_COMPILING
    return asked.on_gpu and asked.machine.itemsize == 2 and model.has_layers and plain and large


def _filled(estimate: Estimate) -> Estimate:
    """On a GPU, the micro-batch takes what the update leaves, and then the cache what the rest leaves."""
    if not estimate.on_gpu:
        return estimate
    if not _cache_is_open(estimate):
        return estimate.updated({"train.micro_batch_tokens": estimate.budget().tokens})
    context = estimate.work.context
    least = estimate.updated(_caching(estimate, context))
    share = 0.5 if _never_sleep(estimate.config) else 1  # Two that never sleep each get half of what is to spare.
    least = least.updated({"train.micro_batch_tokens": least.budget(share).tokens})
    spare = max((usable_memory(estimate.machine.memory) - least.peak_beside_cache) // estimate.cached_bytes - 1, 0)
    return least.updated(_caching(estimate, min(context + spare, estimate.config.rollout.max_running * context)))


def _never_sleep(config: Config) -> bool:
    return config.colocated and not config.sleep_level


def _cache_is_open(estimate: Estimate) -> bool:
    """A server that sleeps, or has devices of its own, keeps its usual share."""
    config, rollout = estimate.config, estimate.config.rollout
    unset = estimate.engine is not None and rollout.memory == "auto" and not rollout.cache_tokens
    return unset and (rollout.engine == "builtin" or _never_sleep(config))


def _caching(estimate: Estimate, tokens: float) -> dict[str, Any]:
    """The keys that give the engine a cache of that size."""
    rollout, machine = estimate.config.rollout, estimate.machine
    if rollout.engine == "builtin":
        return {"rollout.cache_tokens": int(tokens)}
    weights = estimate.work.model.parameters * machine.itemsize / rollout.tensor
    return {"rollout.memory": min((weights + (tokens + 1) * estimate.cached_bytes) / machine.memory, 1.0)}


WANTED = 3
MAX_DEVICES = 4096


def nearest(estimate: Estimate, check: Callable[[Config], None]) -> list[tuple[list[str], Estimate]]:
    """Each is some overrides, and their settled estimate. The fewest devices come first, and then the least change."""
    found, rollout = _search(estimate, check), estimate.config.rollout
    if (found and found[0][1].config.devices == estimate.config.devices) or rollout.engine != "builtin":
        return found
    # A server can be split further than the built-in engine, and be given most of its devices.
    server = ["rollout.engine=sglang", f"rollout.memory={WHOLE_ENGINE_SHARE}"]
    try:
        estimate = replace(estimate, config=load_config(estimate.config, server))
    except InputError:
        return found
    found += [([*server, *overrides], other) for overrides, other in _search(estimate, check)]
    return sorted(found, key=lambda pair: pair[1].config.devices)[:WANTED]


def _search(estimate: Estimate, check: Callable[[Config], None]) -> list[tuple[list[str], Estimate]]:
    found: list[tuple[list[str], Estimate]] = []
    config, scale = estimate.config, 1
    while len(found) < WANTED and config.devices * scale <= MAX_DEVICES:
        for changes in sorted(_candidates(estimate, scale), key=len):
            overrides = [f"{key}={'null' if value is None else value}" for key, value in changes.items()]
            if len(found) == WANTED or any(set(simpler) <= set(overrides) for simpler, _ in found):
                continue
            other = estimate.updated(changes)
            if could_fit(other) and (other := settle(other)).fits:
                try:
                    check(load_config(config, overrides))
                except InputError:
                    continue
                found.append((overrides, other))
        scale *= 2
    return found


def _candidates(estimate: Estimate, scale: int) -> Iterator[dict[str, Any]]:
    config, node = estimate.config, estimate.machine.node_devices
    train, devices = config.train, config.train.devices * scale
    options: dict[str, list[Any]] = {}
    options["train.context"] = _doublings(train.context, min(devices, 8))
    if train.backend == "megatron":
        options["train.tensor"] = _doublings(train.tensor, min(devices, node))
        options["train.pipeline"] = _doublings(train.pipeline, min(devices, 16))
        options["train.expert"] = _doublings(train.expert, min(devices, 64) * bool(estimate.work.model.experts))
    elif devices > node:
        options["train.shards"] = [devices]
    grown = {}
    for role in config.role_table.values():
        if not role.owns_devices or role.kind == "grades":  # That is whole on each device, however many there are.
            continue
        section = role.section
        if scale > 1 and not role.beside:
            grown[f"{role.key}.devices"] = section.devices * scale
        if scale > 1 and section.nodes != "auto":
            grown[f"{role.key}.nodes"] = section.nodes * scale
        if role.kind != "trains":
            options[f"{role.key}.tensor"] = _doublings(section.tensor, min(section.devices * scale, node))
    options |= _memory_settings(config)  # Last, so that they are tried first.
    for values in itertools.product(*([..., *values] for values in options.values())):
        changes = grown | {key: value for key, value in zip(options, values, strict=True) if value is not ...}
        degree = {key: changes.get(f"train.{key}", getattr(train, key)) for key in ("tensor", "pipeline", "context")}
        if changes and devices % (degree["tensor"] * degree["pipeline"] * degree["context"]) == 0:
            yield changes


def _doublings(start: int, most: int) -> list[int]:
    return [start << power for power in range(1, most.bit_length()) if start << power <= most]


def _memory_settings(config: Config) -> dict[str, list[Any]]:
    """Those that the config has fixed, and that the plan would otherwise have chosen. Then deeper sleep."""
    train, rollout = config.train, config.rollout
    options: dict[str, list[Any]] = {
        f"train.{key}": ["auto"]
        for key in ("activation_checkpointing", "offload", "micro_batch_tokens")
        if getattr(train, key) != "auto"
    }
    if config.generator and not rollout.urls:
        shares = ["auto"] if rollout.engine == "builtin" else ["auto", WHOLE_ENGINE_SHARE, 0.5]
        options["rollout.memory"] = [share for share in shares if share != rollout.memory]
        options["rollout.cache_tokens"] = [None] if rollout.cache_tokens else []
        options["rollout.sleep_level"] = list(range(rollout.sleep_level + 1, 3)) if config.colocated else []
    return options
