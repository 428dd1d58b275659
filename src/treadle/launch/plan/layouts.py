"""The layouts nearest to a config's own that fit in memory. None changes what the run computes."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from treadle.config import Config, load_config
from treadle.errors import InputError
from treadle.launch.plan.memory import Estimate

WANTED = 3
MAX_DEVICES = 4096


def nearest(estimate: Estimate, check: Callable[[Config], None]) -> list[tuple[list[str], Estimate]]:
    """Each is some overrides. Those with the fewest devices come first, and among them those that change least."""
    found, rollout = _search(estimate, check), estimate.config.rollout
    if found or rollout.urls or rollout.cache_tokens:
        return found
    # A server can be split further than the built-in engine, and be given most of its devices.
    server = ["rollout.engine=sglang"] * (rollout.engine == "builtin") + ["rollout.memory=0.85"]
    try:
        estimate = replace(estimate, config=load_config(estimate.config, server))
    except InputError:
        return []
    return [([*server, *overrides], other) for overrides, other in _search(estimate, check)]


def _search(estimate: Estimate, check: Callable[[Config], None]) -> list[tuple[list[str], Estimate]]:
    found: list[tuple[list[str], Estimate]] = []
    config, scale = estimate.config, 1
    while len(found) < WANTED and config.devices * scale <= MAX_DEVICES:
        for changes in sorted(_candidates(estimate, scale), key=len):
            overrides = [f"{role}.{key}={str(value).lower()}" for (role, key), value in changes.items()]
            if len(found) == WANTED or any(set(simpler) <= set(overrides) for simpler, _ in found):
                continue
            if replace(estimate, config=_with(config, changes)).peak <= estimate.machine.memory:
                try:
                    check(valid := load_config(config, overrides))
                except InputError:
                    continue
                found.append((overrides, replace(estimate, config=valid)))
        scale *= 2
    return found


def _candidates(estimate: Estimate, scale: int) -> Iterator[dict[tuple[str, str], Any]]:
    config, node = estimate.config, estimate.machine.node_devices
    train, devices = config.train, config.train.devices * scale
    options: dict[tuple[str, str], list[Any]] = {("train", "activation_checkpointing"): [True]}
    options["train", "context"] = _doublings(train.context, min(devices, 8))
    if train.backend == "megatron":
        options["train", "tensor"] = _doublings(train.tensor, min(devices, node))
        options["train", "pipeline"] = _doublings(train.pipeline, min(devices, 16))
        options["train", "expert"] = _doublings(train.expert, min(devices, 64) * bool(estimate.work.model.experts))
    elif devices > node:
        options["train", "shards"] = [devices]
    grown = {}
    for name, role in config.roles.items():
        if scale > 1 and not getattr(role, "urls", ()):
            grown[name, "devices"] = role.devices * scale
            grown |= {(name, "nodes"): role.nodes * scale} if role.nodes != "auto" else {}
        if name != "train" and not getattr(role, "urls", ()):
            options[name, "tensor"] = _doublings(role.tensor, min(role.devices * scale, node))
    if config.colocated and devices > 1:
        options["rollout", "sleep_level"] = [2]
    for values in itertools.product(*([None, *values] for values in options.values())):
        changes = grown | {key: value for key, value in zip(options, values, strict=True) if value is not None}
        degree = {key: changes.get(("train", key), getattr(train, key)) for key in ("tensor", "pipeline", "context")}
        if changes and devices % (degree["tensor"] * degree["pipeline"] * degree["context"]) == 0:
            yield changes


def _doublings(start: int, most: int) -> list[int]:
    return [start << power for power in range(1, most.bit_length()) if start << power <= most]


def _with(config: Config, changes: dict[tuple[str, str], Any]) -> Config:
    """Unchecked, which is quick."""
    roles = {role: {key: value for (owner, key), value in changes.items() if owner == role} for role, _ in changes}
    return config.model_copy(update={role: getattr(config, role).model_copy(update=it) for role, it in roles.items()})
