"""Decides what a config leaves `auto`, so that a run fits by itself. It reads a machine's size, never what is free."""

from typing import Any

from treadle.accelerator.device import usable_memory
from treadle.accelerator.rehearsal import rehearsing
from treadle.config import Config
from treadle.launch.plan.memory import Estimate
from treadle.trainer.budget import MIN_TOKENS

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
    plain = train.backend == "torch" and train.tensor == 1 and not model.experts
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
