"""`treadle audit`, and the part of it that every run starts with."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from treadle.accelerator.device import release_memory
from treadle.audit.data import audit_data
from treadle.audit.findings import AuditFinding
from treadle.audit.probes import Prober
from treadle.audit.replies import spread
from treadle.audit.rewards import GOLD_FACTOR, ProbeOptions, audit_rewards
from treadle.audit.samples import audit_samples, describe_samples
from treadle.config import Config
from treadle.config.rollout import EvalConfig, RewardConfig, labels_of
from treadle.data.prompts import TrainingSet
from treadle.errors import InputError, summary
from treadle.launch.evaluation import sample_sets
from treadle.launch.inputs import Inputs, read_inputs
from treadle.records import Prompt
from treadle.rewards.worker import BUILT_IN
from treadle.runs.display import Display
from treadle.system.threads import Background

log = logging.getLogger(__name__)

ROWS_AT_START = 12


def audit(config: Config, rows: int, forms: Sequence[str], sample: int) -> tuple[list[AuditFinding], dict[str, Any]]:
    """The findings, and what `sample` prompts say of the model."""
    with ExitStack() as stack:
        stack.callback(release_memory)
        display = stack.enter_context(closing(Display()))
        inputs = read_inputs(config, stack, here=bool(sample))
        config, train = inputs.config, inputs.data.train
        assert train
        if inputs.source.estimates_tokens:
            raise InputError(f"model: {config.model} has no tokenizer, which the rewards' replies pass through.")
        if sample and not config.algorithm.on_policy:
            raise InputError("--sample shows what training would sample, and this algorithm samples nothing.")
        for task in config.tasks.values():
            if task.rewards and task.self_contained:
                log.warning(f"Only --sample tests {task.rewards_key}, which grade the episodes of {task.code_key}.")
        for role in config.roles_that("grades"):
            log.warning(f"Only --sample tests the reward `{role.name}`, which needs its weights.")
        findings = _data(inputs, (prompt for it in train.sets for prompt in it.untokenised()))
        options = ProbeOptions(rows, config.sampling.max_tokens, forms)
        findings += _rewards(inputs, options, lambda reward: not (reward.learned and reward.learned.local))
        if not sample:
            return findings, {}
        groups = sample_sets(_for_sampling(inputs, sample), display)["train"]
        return findings + audit_samples(groups, inputs.codec, config.needs_contrast), describe_samples(groups)


def warn_of_findings(inputs: Inputs) -> None:
    """A user's reward is never called, since it may keep state or cost money, and no program is run."""
    assert inputs.data.train
    findings = _data(inputs, (prompt for it in inputs.data.train.sets for prompt in it.checked))
    options = ProbeOptions(ROWS_AT_START, inputs.config.sampling.max_tokens)
    try:
        findings += _rewards(inputs, options, lambda reward: reward.reference in BUILT_IN.keys() - {"code"})
    except Exception as error:  # Such as a chat template that cannot write a reply, which training never asks of it.
        log.warning(f"The rewards could not be audited, and the run goes on. {summary(error)}")
    for finding in findings:
        log.warning(f"{finding} `treadle audit` tests more.")


def _data(inputs: Inputs, training: Iterable[Prompt]) -> list[AuditFinding]:
    config = inputs.config
    played = [name for name, task in config.tasks.items() if task.self_contained]
    graded = [name for name, task in config.tasks.items() if task.rewards and config.data.layout == "prompts"]
    return audit_data(training, inputs.data.held_out, played, graded)


def _rewards(inputs: Inputs, options: ProbeOptions, chosen: Callable[[RewardConfig], bool]) -> list[AuditFinding]:
    assert inputs.data.train
    with closing(Background()) as background:  # A notebook's own thread has a loop running.
        sets = inputs.data.train.sets if inputs.config.generator else ()
        return [finding for rows in sets for finding in _of_source(inputs, rows, options, chosen, background)]


def _of_source(
    inputs: Inputs,
    rows: TrainingSet,
    options: ProbeOptions,
    chosen: Callable[[RewardConfig], bool],
    background: Background,
) -> list[AuditFinding]:
    task = inputs.config.tasks[rows.reader.source]
    grader = inputs.grader.by_source[task.name]
    probers = [
        Prober(label, reward, grader, inputs.codec, inputs.source.stop_ids, background)
        for label, reward in zip(labels_of(task.rewards), task.rewards, strict=True)
        if chosen(reward) and not task.self_contained
    ]
    places = spread(range(len(rows.checked)), GOLD_FACTOR * options.rows)
    may_read_images = not all(prober.reward.reference in BUILT_IN for prober in probers)
    prompts = [rows.whole(at) if may_read_images else rows.checked[at] for at in places]
    findings = audit_rewards(probers, prompts, options)
    return [replace(it, subject=f"{it.subject} of `{task.name}`") for it in findings] if task.name else findings


def _for_sampling(inputs: Inputs, count: int) -> Inputs:
    """As an evaluation, on training prompts and with training's settings."""
    config, train = inputs.config, inputs.data.train
    assert train
    places = spread([(rows, at) for rows in train.sets for at in range(len(rows.checked))], count)
    sampling = EvalConfig(**dict(config.sampling)).model_copy(update={"samples": config.batch.samples})
    data = replace(inputs.data, held_out={"train": [rows.whole(at) for rows, at in places]})
    return replace(inputs, config=config.updated({"eval": sampling}), data=data)
