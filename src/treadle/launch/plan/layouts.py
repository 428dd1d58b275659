"""The layouts nearest to a config's own that fit in memory. None changes what the run computes."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from treadle.config import Config, load_config
from treadle.config.roles import WHOLE_ENGINE_SHARE
from treadle.errors import InputError
from treadle.launch.plan.memory import Estimate
from treadle.launch.plan.settling import could_fit, settle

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
        if not role.owns_devices:
            continue
        section = role.section
        if scale > 1:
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
