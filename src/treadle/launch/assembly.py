"""The parts that stay in the driver, put together around the running roles: the collector, and the whole `Loop`."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

from treadle.algorithms.models import Models
from treadle.checkpoint.description import HAS_TEMPLATE, tokenizer_files, with_dtype
from treadle.checkpoint.manager import CheckpointManager, Contents
from treadle.config.serialize import as_yaml, resolved
from treadle.data.mixture import Curriculum
from treadle.launch.export import export_last
from treadle.launch.inputs import Inputs
from treadle.launch.roles import Roles
from treadle.launch.stores import own_store
from treadle.loop import Loop
from treadle.protocols import Environment
from treadle.records import Ids, Prompt
from treadle.rollout.collector import Collector, Evaluation, SingleTurn
from treadle.rollout.steps import Draws, Rollout
from treadle.runs.display import Display
from treadle.runs.folder import RunFolder
from treadle.runs.guard import Guard
from treadle.runs.metrics import Health
from treadle.runs.recorder import Recorder, Trackers
from treadle.runs.services import ServiceRegistry
from treadle.runs.sources import SourceLog
from treadle.trainer.client import JointState


def start_collector(
    inputs: Inputs,
    roles: Roles,
    display: Display,
    stack: ExitStack,
    folder: Path | None = None,
    check: Callable[[], None] = lambda: None,
) -> tuple[Collector | None, str | None]:
    """With the registry of services, and any gateway and agents. Also returns the gateway's URL."""
    config, engine, background = inputs.config, roles.engine, roles.background
    registry = ServiceRegistry(engine, config.model, folder)
    background.start(registry.watch())
    if engine is None:
        return None, None

    def show(prompt: Prompt, ids: Ids) -> None:
        if not display.has_shown_prompt:
            display.prompt(prompt, inputs.codec.verbatim(ids))

    inputs.grader.connect(roles.groups)
    played: dict[str | None, Environment] = {None: SingleTurn(engine, inputs.grader)}  # By the key of their code.
    if inputs.gateway:
        gateway = inputs.gateway.start(engine, lambda: registry.services, background, stack)
        registry.gateway = gateway.url
        for task in config.tasks.values():
            if task.code_key not in played:
                played[task.code_key] = inputs.gateway.agents(task, gateway, inputs.grader, show, stack)
    environments = {name: played[task.code_key] for name, task in config.tasks.items()}
    collector = Collector(engine, environments, inputs.grader, background, config.seed, inputs.source.stop_ids, check)
    return collector, registry.gateway


def users_code(inputs: Inputs) -> dict[str, Any]:
    """The functions, classes and files that the config names, by their keys."""
    config, name = inputs.config, inputs.config.algorithm.name
    named = {key: code for task in config.tasks.values() for key, code in task.users_code().items()}
    return named | {"algorithm": name if isinstance(name, str) and ":" in name else type(inputs.algorithm)}


def make_loop(
    inputs: Inputs,
    roles: Roles,
    collector: Collector | None,
    folder: RunFolder,
    display: Display,
    description: Mapping[str, bytes],
    sources: SourceLog,
    guard: Guard,
    stack: ExitStack,
) -> Loop:
    """The `description` is the files of `model/`, less the weights."""
    config, steps, train = inputs.config, inputs.data.steps, inputs.data.train
    assert train and roles.trainer
    versions = {name: version(name) for name in ("treadle", "torch", "transformers")}
    fingerprints = {"data": train.fingerprint, "rows": train.rows_fingerprint}
    facts = {"steps": steps, **fingerprints, **roles.facts, "versions": versions, HAS_TEMPLATE: True}
    facts |= {"revisions": inputs.revisions.commits} if inputs.revisions.commits else {}
    settings, base = resolved(inputs.unpinned), config.portable.trainer.model
    run = {"config": settings, "backend": config.train.backend, "base": base, **facts}
    contents = Contents(run, description)
    state = JointState(roles.trainer, roles.other_trainers)
    checkpoints = CheckpointManager(
        config.checkpoint,
        config.recovery.silence,
        own_store(folder),
        state,
        contents,
        folder.logs,
        steps=steps,
        mirror=folder.mirror,
        storage=inputs.storage,
        also_keep=guard.retained,
    )
    from_checkpoint = functools.partial(export_last, folder.path, checkpoints, config.export.dtype)
    stack.callback(checkpoints.close)
    health = Health(
        steps=steps,
        precision=roles.facts["precision"],
        updates=config.batch.updates,
        max_tokens=config.sampling.max_tokens,
        rewarded=config.rewarded,
        needs_rewards=config.algorithm.name != "gkd",
        needs_contrast=config.needs_contrast,
    )
    trackers = stack.enter_context(closing(Trackers(config.log.to, folder.path, settings)))
    adapter = {"adapter": tokenizer_files(description) | inputs.adapter} if inputs.adapter else {}
    curriculum = Curriculum(train, config.seed, config.data.flat_weight)
    sections = config.batch, config.sampling, config.algorithm
    return Loop(
        steps,
        Rollout(collector, Draws(curriculum), *sections, config.rollout.staleness, steps, curriculum),
        Evaluation(collector, inputs.data.held_out, config.evaluation),
        inputs.algorithm,
        Models(roles.trainer, inputs.frozen_models(roles.scorers), roles.other_trainers.get("critic")),
        roles.weight_sync,
        checkpoints,
        Recorder(
            folder,
            display,
            trackers,
            health,
            inputs.codec,
            config.log,
            config.eval,
            as_yaml(inputs.unpinned),
            facts,
            {**adapter, "model": with_dtype(description, config.export.dtype)},
            sources,
            guard,
        ),
        export=None if roles.share_folder else from_checkpoint,
    )
