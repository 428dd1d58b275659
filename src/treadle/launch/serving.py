"""`treadle serve`: the gateway and its engines, with no trainer."""

import asyncio
import gc
import logging
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from treadle.chat.tokenizer import ChatTokenizer
from treadle.checkpoint.description import HAS_TEMPLATE
from treadle.config import Config, load_config
from treadle.errors import InputError, Preempted
from treadle.launch.checks import check_engine, check_servers
from treadle.launch.gateway import check_gateway
from treadle.launch.inputs import Lengths, usable_context
from treadle.launch.references import RunReference
from treadle.launch.revisions import Pinning, pinned
from treadle.launch.roles import start_roles
from treadle.model.loading import find_model
from treadle.runs.display import Display
from treadle.runs.folder import read_facts
from treadle.runs.services import ServiceRegistry
from treadle.runtime.workers import Restarts
from treadle.system.preemption import Preemption

log = logging.getLogger(__name__)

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
    "data.control_tokens",
    "data.image",
    "revision",
)


def serve(name: str, overrides: Sequence[str]) -> None:
    """Until SIGTERM or Ctrl-C."""
    with ExitStack() as stack:
        stack.enter_context(closing(Display(live=False)))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="treadle-"))
        config = _configure(name, overrides, Path(scratch))
        config, _ = pinned(config, Pinning.temporary(config, stack, resumes=False), training=False)
        source = find_model(config.trainer.model, config.trust_remote_code)
        (role,) = config.roles_that("generates")
        check_servers(config, [role.name])
        check_engine(config, role, source)
        codec = ChatTokenizer(
            source.tokenizer, config.data, config.gateway.tool_format, source.image_reader(config.data.image)
        )
        gateway = check_gateway(config.updated({"model": name}), source, codec, usable_context(config, source), stack)
        lengths = Lengths(gateway.longest, gateway.longest)
        roles = start_roles(config, [role], lengths, Restarts(config.recovery.restarts), stack)
        assert roles.engine and roles.weight_sync
        roles.weight_sync.publish(0)
        background = roles.background
        registry = ServiceRegistry(roles.engine, name, None)
        background.start(registry.watch())
        url = gateway.start(roles.engine, lambda: registry.services, background, stack).url
        gc.freeze()  # Otherwise a request that makes many objects has all the libraries' searched, again and again.
        preemption = Preemption("Stopping.")
        with preemption.listening(), suppress(Preempted):
            print(url, flush=True)
            background.run(asyncio.Event().wait(), preemption.check)


def _configure(name: str, overrides: Sequence[str], scratch: Path) -> Config:
    for override in overrides:
        if not override.startswith(tuple(f"{key}{end}" for key in _SERVING_KEYS for end in ".=")):
            raise InputError(f"the override {override} has no effect on serving. These do: {', '.join(_SERVING_KEYS)}.")
    values: dict[str, Any] = {
        "model": name,
        "output_dir": scratch,
        "rewards": "exact",  # Never called, but a config needs one.
        "colocate": [],
    }
    values["sampling"] = {"max_tokens": 1 << 20}
    run = RunReference.parse(name)
    if run.exists:
        facts = read_facts(run.path) if run.finished else run.checkpoint().run
        trained = load_config(facts.get("config") or run.path / "config.yaml")
        template = dict(trained.data.template)
        if facts.get(HAS_TEMPLATE):  # The model has it, whatever has become of the file.
            template.pop("chat_template", None)
        values["data"] = {
            "template": template,
            "date": trained.data.date,
            "control_tokens": trained.data.control_tokens,
        }
        values["gateway"] = {"tool_format": trained.gateway.tool_format}
        values["trust_remote_code"] = trained.trust_remote_code
        if system := trained.data.system:
            log.warning(f"The run trained with data.system, which the gateway never adds. Send it yourself: {system}")
    return load_config(values, overrides, trains=False)
