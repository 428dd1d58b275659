"""`treadle eval`: the held-out sets on the config's own engine, with no trainer."""

import itertools
import json
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.accelerator.device import gpu_count, release_memory
from treadle.algorithms.updates import Metrics
from treadle.config import Config, ConfigSource, load_config
from treadle.config.rollout import SamplingConfig
from treadle.config.serialize import as_yaml, resolved
from treadle.config.tasks import at_revision
from treadle.errors import InputError, RunError, Unavailable
from treadle.launch.assembly import start_collector
from treadle.launch.checks import check_engine, check_servers
from treadle.launch.inputs import Inputs, read_inputs
from treadle.launch.placement import launched
from treadle.launch.roles import Roles, start_roles
from treadle.launch.specs import model_spec
from treadle.records import Group
from treadle.rollout.collector import Evaluation
from treadle.runs.display import Display
from treadle.runs.folder import EVALUATIONS
from treadle.runs.logs import to_json
from treadle.runs.metrics import always_fails, by_source, describe_eval, transcripts
from treadle.runs.scores import score_line
from treadle.runtime.workers import Restarts
from treadle.system.files import replace_text, write_files
from treadle.trainer.scorer import LocalScorer
from treadle.trainer.torch.rank import ScorerReplica

log = logging.getLogger(__name__)


def evaluate(
    config: ConfigSource, overrides: Sequence[str] = (), *, to: str | os.PathLike[str] | None = None
) -> list[dict[str, Any]]:
    """Score the config's model on `data.eval`. Returns a line for each set, as in eval.jsonl.

    The file `to` gets every sample as a line of JSON, with the row that it came from.
    """
    config = load_config(config, overrides, trains=False)
    if not config.data.eval_sets:
        raise InputError("data.eval is not set, so there is nothing to evaluate on.")
    with launched(config), ExitStack() as stack:
        stack.callback(release_memory)
        display = stack.enter_context(closing(Display()))
        inputs = read_inputs(config, stack, training=False)
        file = None if to is None else _checked_file(Path(to).expanduser())
        folder = _destination(config, overrides, quiet=bool(file))
        inputs.show_first_prompt(display)
        display.phase("eval")
        sets = sample_sets(inputs, display)
        measured = _measured(inputs, sets) if inputs.algorithm.measures_held_out else {}
        lines = [describe_eval(0, name, groups, config.eval, measured.get(name, {})) for name, groups in sets.items()]
        if file:
            _write_samples(file, sets, inputs, sampled_with(config))
            display.say(f"Every sample is in {file}", "bold")
        if folder:
            display.say(f"The scores and samples are in {_write(folder, lines, sets, inputs)}", "bold")
    for groups in by_source(group for held_out in sets.values() for group in held_out).values():
        for label in groups[0].episodes[0].failures:
            if all(label in episode.failures for group in groups for episode in group.episodes):
                raise RunError(always_fails(label, groups))
    return lines


def sampled_with(config: Config) -> dict[str, Any]:
    """The model, and all that decides its samples."""
    keys = {*SamplingConfig.model_fields, "samples"}
    sampling = config.evaluation.model_dump(mode="json", include=keys) | {"seed": config.seed}
    return {"model": at_revision(config.model, config.revision), "sampling": sampling}


def _checked_file(file: Path) -> Path:
    """An earlier evaluation is replaced, but no other file."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=file.parent).close()
        if file.exists() and not (file.is_file() and (not file.stat().st_size or _is_ours(file))):
            raise InputError(f"--to: {file} exists, and is not what an evaluation wrote. Choose another name.")
    except OSError as error:
        raise InputError(f"--to: {file} cannot be written: {error.strerror}.") from None
    return file


def _is_ours(file: Path) -> bool:
    with file.open("rb") as opened, suppress(ValueError, TypeError, RecursionError):
        return {"set", "row", "sampling", "config"} <= set(json.loads(opened.readline()))
    return False


def _write_samples(file: Path, sets: Mapping[str, Sequence[Group]], inputs: Inputs, labels: Mapping[str, Any]) -> None:
    """The first line also has the whole config, for `treadle compare`."""
    config = {"config": resolved(inputs.revisions.with_names(inputs.config))}
    lines: list[str] = []
    for name, group in ((name, group) for name, groups in sets.items() for group in groups):
        prompt = group.prompt
        source = {"index": prompt.index, "file": prompt.file, "line": prompt.line, "row": dict(prompt.row)}
        for episode in transcripts([group], inputs.codec):
            line = {"set": name, **source, **episode, **labels, "step": 0, **({} if lines else config)}
            lines.append(f"{to_json(line)}\n")
    try:
        replace_text(file, "".join(lines))
    except OSError as error:
        raise RunError(f"{file} cannot be written: {error.strerror}.") from None


def _destination(config: Config, overrides: Sequence[str], quiet: bool) -> Path | None:
    """The `output_dir` of a config that can train is that run's, so only an override makes it the evaluation's."""
    given = "output_dir" in config.model_fields_set
    overridden = any(override.partition("=")[0].strip() == "output_dir" for override in overrides)
    path = Path(config.output_dir).expanduser()
    if given and (overridden or not config.data.train) and not any(path.glob("run.json")):
        if "://" in config.output_dir:
            raise InputError(f"output_dir is the URL {config.output_dir}, but must be a folder that is mounted here.")
        try:
            (path / EVALUATIONS).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"output_dir: {path} cannot be used as a folder: {error.strerror}.") from None
        return path / EVALUATIONS
    if not quiet and (given or "samples" in config.log.model_fields_set):
        log.warning(
            "Nothing is written, so output_dir and log.samples have no effect. To keep the scores and samples, "
            "add --to FILE, or the override output_dir=DIR, with a folder that holds no training run."
        )
    return None


def _write(parent: Path, lines: list[dict[str, Any]], sets: Mapping[str, Sequence[Group]], inputs: Inputs) -> Path:
    """Into a new, numbered folder, which is returned."""
    samples = [
        {"step": 0, "set": name, **episode}
        for name, groups in sets.items()
        for episode in itertools.islice(transcripts(groups, inputs.codec), inputs.config.log.limit)
    ]
    logs = {"eval.jsonl": lines, "eval_samples.jsonl": samples}
    logs["eval_scores.jsonl"] = [score_line(0, name, groups) for name, groups in sets.items()]
    files = {name: "".join(f"{to_json(line)}\n" for line in it).encode() for name, it in logs.items()}
    try:
        folder = _new_folder(parent)
        write_files(folder, files | {"config.yaml": as_yaml(inputs.revisions.with_names(inputs.config)).encode()})
    except OSError as error:
        raise RunError(f"{parent} cannot be written to: {error.strerror}.") from None
    return folder


def _new_folder(parent: Path) -> Path:
    folders = (parent / str(number) for number in itertools.count(1))
    while True:
        with suppress(FileExistsError):  # Evaluations may run side by side.
            folder = next(folders)
            folder.mkdir()
            return folder


def sample_sets(inputs: Inputs, display: Display) -> dict[str, list[Group]]:
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="treadle-"))
        config = inputs.config.updated({"output_dir": scratch, "colocate": ()})
        try:
            roles = _start_engine(config, inputs, stack)
        except Unavailable as reason:
            log.warning(f"This evaluation runs on the built-in engine, in one process. {reason}")
            roles = _start_engine(config.on_one_device, inputs, stack)
        if roles.weight_sync:
            roles.weight_sync.publish(0)
        collector, _ = start_collector(inputs, roles, display, stack)
        return dict(Evaluation(collector, inputs.data.held_out, config.evaluation).collect())


def _start_engine(config: Config, inputs: Inputs, stack: ExitStack) -> Roles:
    wanted = [*config.roles_that("generates"), *config.roles_that("grades")]
    for role in wanted:
        if config.rollout.urls:
            raise Unavailable(f"The servers at rollout.urls may hold other weights than those of {config.model}.")
        cores = os.cpu_count() or 1
        if role.section.devices > cores and not (config.joins_a_cluster or gpu_count()):
            raise Unavailable(f"{role.key}.devices is {role.section.devices}, and there are {cores} cores and no GPU.")
        if role.kind == "generates":
            check_servers(config, [role.name])
            check_engine(config, role, inputs.source)
    with ExitStack() as attempt:
        roles = start_roles(config, wanted, inputs.lengths, Restarts(config.recovery.restarts), attempt)
        stack.push(attempt.pop_all())
    return roles


def _measured(inputs: Inputs, sets: Mapping[str, Sequence[Group]]) -> dict[str, Metrics]:
    """In this process, once the engine has gone."""
    config = inputs.config
    release_memory()

    def load(name: str, sleeps: bool) -> LocalScorer:
        return ScorerReplica(model_spec(config, name), config.train, config.sampling.temperature, sleeps).scorer

    scorers = {role.name: load(role.name, sleeps=True) for role in config.roles_that("scores")}
    policy = replace(load(config.trainer.name, sleeps=False), frozen=scorers)
    frozen = inputs.frozen_models(scorers)
    return {name: inputs.algorithm.held_out_metrics(groups, policy, frozen) for name, groups in sets.items()}
