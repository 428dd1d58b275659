"""`treadle serve`: the gateway and its engines, with no trainer."""

import asyncio
import functools
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from treadle.accelerator.device import pick_dtype, prepare_device
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config import Config, load_config
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.engines.replica import Replica
from treadle.engines.router import ReplicaRouter
from treadle.engines.shared import SharedEngine
from treadle.errors import InputError, Preempted, WorkerLost
from treadle.launch import servers
from treadle.launch.checks import check_engine
from treadle.launch.export import export
from treadle.launch.gateway import GatewaySetup, check_gateway
from treadle.launch.inputs import usable_context
from treadle.launch.on_ray import backend_of
from treadle.model.loading import load_policy
from treadle.model.source import find_model
from treadle.protocols import Replicas
from treadle.runs.display import Display
from treadle.runs.services import ServiceRegistry
from treadle.runtime.ray import Cluster
from treadle.runtime.workers import Restarts
from treadle.system.preemption import Preemption
from treadle.system.threads import Background

_SERVING_KEYS = (
    "gateway",
    "rollout",
    "sampling",
    "precision",
    "trust_remote_code",
    "ray",
    "recovery",
    "data.template",
    "data.date",
)


def serve(name: str, overrides: Sequence[str]) -> None:
    """Until SIGTERM or Ctrl-C."""
    with ExitStack() as stack:
        stack.enter_context(closing(Display(live=False)))
        config = _configure(name, overrides, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="treadle-"))))
        source = find_model(config.model, config.trust_remote_code)
        servers.check_servers(config)
        check_engine(config, source)
        shown = config.model_copy(update={"model": name})
        front = check_gateway(
            shown, source, ChatTokenizer(source.tokenizer, config.data), usable_context(config, source), stack
        )
        background = stack.enter_context(closing(Background()))
        alone = not config.servers and config.rollout.workers == 1 and config.ray.address is None
        engine = _in_this_process(config, front, background) if alone else _on_ray(config, front, stack)
        stack.callback(background.cancel_all)
        registry = ServiceRegistry(engine, name, None)
        background.start(registry.watch())
        url = front.start(engine, lambda: registry.services, background, stack).url
        with (preemption := Preemption("Stopping.")).listening(), suppress(Preempted):
            print(url, flush=True)
            background.run(asyncio.Event().wait(), preemption.check)


def _configure(name: str, overrides: Sequence[str], scratch: Path) -> Config:
    for override in overrides:
        if not override.startswith(tuple(f"{key}{end}" for key in _SERVING_KEYS for end in ".=")):
            raise InputError(f"the override {override} has no effect on serving. These do: {', '.join(_SERVING_KEYS)}.")
    # A config is a training run's, so this has placeholders for what that needs.
    values: dict[str, Any] = {
        "model": name,
        "output_dir": scratch,
        "rewards": "exact",
        "data": {"train": "none"},
        "colocate": [],
    }
    values["sampling"] = {"max_tokens": 1 << 20}
    if ((run := Path(name).expanduser()) / "run.json").exists():
        trained = load_config(run / "config.yaml")
        values["data"] |= {"template": trained.data.template, "date": trained.data.date}
        values["model"], values["trust_remote_code"] = run / "model", trained.trust_remote_code
        if '"finished": true' not in (run / "run.json").read_text():
            export(run, None, scratch / "model")
            values["model"] = scratch / "model"
    return load_config(values, overrides)


def _in_this_process(config: Config, front: GatewaySetup, background: Background) -> Replicas:
    policy = load_policy(front.source, pick_dtype(config.precision, device := prepare_device()), device)
    engine = SharedEngine(
        BuiltinEngine(policy, front.codec.verbatim, config.rollout, front.longest, background), background
    )
    engine.publish(0)
    return engine


def _on_ray(config: Config, front: GatewaySetup, stack: ExitStack) -> Replicas:
    role, restarts = config.rollout, Restarts(config.recovery.restarts)
    cluster = stack.enter_context(Cluster(config.ray.address, device=config.ray.device, wait=config.ray.wait))
    pool = cluster.reserve(role.workers, None if role.nodes == "auto" else role.nodes, "rollout", cpu=bool(role.urls))
    make = functools.partial(servers.worker("rollout") if config.servers else Replica, synced=False)
    waits: dict[str, Any] = {"timeout": config.ray.timeout, "silence": config.recovery.silence}
    engines = pool.start(
        make, config.portable, front.longest, role="rollout", backend=backend_of(config, "rollout"), **waits
    )
    engines.span = role.span
    engines.call("resume", 0)

    def mend(lost: WorkerLost, still_lost: Any) -> None:
        if not engines.can_replace([rank for _, rank in lost.lost]):
            raise lost
        restarts.allow(lost, "the engine is replaced, and its requests are redone.")
        engines.replace(sorted(rank for _, rank in lost.lost))
        engines.ready().call("resume", 0)

    return ReplicaRouter(engines, mend)
