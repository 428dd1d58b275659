"""What a release promises: programs written against it keep working, and the runs that it stored resume.

Each `fixtures/release-*` was written by that release's own code, and is never made again. For a new release, put a
`config.yaml` like the last one in a new folder, bring `SHOWN` and the documented members below up to date with its
docs, and run this file on its code:

    PYTHONPATH=RELEASE/src python -m tests.test_release tests/fixtures/release-0.2

That adds:

    interface.txt   what `interface` finds
    run/            the run, stopped by SIGTERM in step 3. Only the absolute path of its base model is made relative
    exported/       the weights that `treadle export` made of it
    finished/       the logs and the weights after the release itself resumed it

A line of interface.txt is an item, and after a colon what it takes. A word in brackets may be left out, and any other
is required. `2:nodes` is given second or by name, `2` only second, and `nodes` only by name. `2...` is any number
from the second on, and `--to=` takes a value. A config section takes its keys, and a key its literal values.

This file has to run on old code and new, so it reaches Treadle through public names alone.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import pkgutil
import runpy
import shutil
import signal
import sys
import tempfile
import typing
from pathlib import Path
from unittest import mock

import pydantic
import pytest
import torch
import typer
import uvicorn
from safetensors.torch import load_file

import treadle

FIXTURES = Path(__file__).parent / "fixtures"
RELEASES = sorted(FIXTURES.glob("release-*"))
SHOWN = ["treadle.cli.questions.data_files"]  # What the docs and the examples import, beyond `treadle.__all__`.
LOGS = ["metrics.jsonl", "samples.jsonl", "eval.jsonl", "eval_samples.jsonl"]
STOPPED_AFTER = 3


def interface():
    """Each item, with the words that it takes. It needs a `project` as the working directory."""
    return dict([*names(), *workers(), *inside_a_run(), *config_keys(treadle.Config), *commands()])


def names():
    for path in [*(f"treadle.{name}" for name in treadle.__all__), *SHOWN]:
        try:
            thing = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            continue  # It is then reported as gone, along with all else that is.
        if inspect.isclass(thing) and issubclass(thing, Exception):
            for base in thing.__mro__[1:]:
                if base not in Exception.__mro__:
                    yield f"python {path} is {base.__name__}", []
            continue
        yield f"python {path}()", parameters(thing)
        if inspect.isclass(thing):
            yield from members(path, thing)


def workers():
    """By type hints, since these objects exist only on Ray."""
    pool = typing.get_type_hints(treadle.Cluster.reserve)["return"]
    group = typing.get_type_hints(pool.start)["return"]
    group = typing.get_origin(group) or group
    yield from members("pool", pool, documented=["start"])
    yield from members("worker_group", group, documented=["call", "run", "sleep", "wake", "close"])


def inside_a_run():
    """What an algorithm is really given in one step, and what the gateway serves meanwhile."""
    seen = {}

    class Watching(treadle.Algorithm):
        def step(self, groups, models, step):
            seen.update(group=groups[0], models=models)
            return super().step(groups, models, step)

        def loss(self, scores, columns):
            seen.update(scores=scores, columns=columns)
            return super().loss(scores, columns)

    config = {
        "model": "base",
        "teacher": "base",
        "output_dir": "watched",
        "steps": 1,
        "data": {"train": "train.jsonl"},
        "batch": {"prompts": 1, "samples": 1},
        "sampling": {"max_tokens": 2},
        "algorithm": {"name": f"watching-{id(Watching)}", "kl": 0.1},
        "gateway": {"port": 0},
        "checkpoint": {"keep": 0},
    }
    treadle.register_algorithm(config["algorithm"]["name"], Watching)
    with mock.patch.object(uvicorn, "Config", wraps=uvicorn.Config) as server, treadle.Run(config) as run:
        run.train()
        models, group = seen["models"], seen["group"]
        episode = group.episodes[0]
        yield from members("treadle.Run", run)
        yield from members("treadle.Algorithm", treadle.Algorithm(run.config))
        yield from members("models", models)
        yield from members("models.learner", models.learner, documented=["score", "update"])
        yield from members("models.reference", models.reference, documented=["score"])
        yield from members("models.teacher", models.teacher)
        yield from members("update", typing.get_type_hints(models.learner.update)["return"])
        yield from members("group", group)
        yield from members("prompt", group.prompt)
        yield from members("episode", episode)
        yield from members("turn", episode.turns[0])
        yield from members("scores", seen["scores"])
    for column in sorted(seen["columns"]):
        yield f"column {column}", []
    for route in server.call_args.args[0].routes:
        for method in sorted(route.methods):
            yield f"route {method} {route.path}", []


def members(label, thing, documented=None):
    """The methods, properties and fields of a class or an object: all the public ones, or only those documented."""
    kind = thing if inspect.isclass(thing) else type(thing)
    found = set(dir(thing))
    if dataclasses.is_dataclass(kind):
        found |= {field.name for field in dataclasses.fields(kind)}
    if issubclass(kind, pydantic.BaseModel):
        found -= set(dir(pydantic.BaseModel))  # Its fields are listed as config keys.
    public = [name for name in found if not name.startswith("_") or name in ("__enter__", "__exit__")]
    for name in sorted(found.intersection(documented or public)):
        member = inspect.getattr_static(kind, name, None)
        if inspect.isfunction(member):
            yield f"python {label}.{name}()", parameters(functools.partial(member, "self"))
        elif isinstance(member, classmethod | staticmethod):
            yield f"python {label}.{name}()", parameters(getattr(kind, name))
        else:
            yield f"python {label}.{name}", []


def parameters(function):
    words = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values(), 1):
        word = {
            parameter.POSITIONAL_ONLY: f"{place}",
            parameter.POSITIONAL_OR_KEYWORD: f"{place}:{parameter.name}",
            parameter.VAR_POSITIONAL: f"{place}...",
            parameter.KEYWORD_ONLY: parameter.name,
            parameter.VAR_KEYWORD: "**",
        }[parameter.kind]
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        required = parameter.default is parameter.empty and not variadic
        words.append(word if required else f"[{word}]")
    return words


def config_keys(section, prefix=""):
    for name, field in section.model_fields.items():
        parts = list(parts_of(field.annotation))
        sections = [part for part in parts if inspect.isclass(part) and issubclass(part, pydantic.BaseModel)]
        keys = [word for inner in sections for word in parameters(inner)]
        values = [f"[{part}]" for part in parts if isinstance(part, str | int)]
        null = ["[null]"] if type(None) in parts else []
        yield f"config {prefix}{name}", keys + values + null
        for inner in sections:
            yield from config_keys(inner, f"{prefix}{name}.")


def parts_of(annotation):
    """The types and the literal values in an annotation, at any depth."""
    yield annotation
    for part in typing.get_args(annotation):
        yield from parts_of(part)


def commands():
    app = pkgutil.resolve_name("treadle.cli.app")
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [it for it in command.params if it.param_type_name == "argument"]
        options = [it for it in command.params if it.param_type_name == "option"]
        spelt = [(it, f"{place}..." if it.nargs < 0 else f"{place}") for place, it in enumerate(arguments, 1)]
        spelt += [(it, flag if it.is_flag else f"{flag}=") for it in options for flag in it.opts + it.secondary_opts]
        yield f"command {name}", [word if it.required else f"[{word}]" for it, word in spelt]


def broken_promises(released, today):
    for item, before in released.items():
        if item not in today:
            yield f"{item} is gone"
            continue
        taken = {way for word in today[item] for way in ways_to_give(word)}
        for word in before:
            if word.strip("[]") not in taken:
                yield f"{item} no longer takes {word}"
        for word in today[item]:
            if not word.startswith("[") and ways_to_give(word).isdisjoint(before):
                yield f"{item} now requires {word}"


def ways_to_give(word):
    bare = word.strip("[]")
    return {bare, *bare.split(":")}


def write_interface(path, items):
    lines = [f"{item}: {' '.join(words)}" if words else item for item, words in items.items()]
    path.write_text("\n".join(lines) + "\n")


def read_interface(path):
    lines = [line.partition(": ") for line in path.read_text().splitlines()]
    return {item: words.split() for item, _, words in lines}


def project(release, folder):
    """Fills a folder with the release's fixture, and the model, the data and the reward that its config names."""
    shutil.copytree(release, folder, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-1/base", folder / "base")
    shutil.copy(FIXTURES / "format-1/train.jsonl", folder)
    shutil.copy(FIXTURES / "format-1/reward.py", folder)
    return folder


def command(*arguments):
    """The `treadle` command, in this process, which has already paid for importing torch."""
    with mock.patch.object(sys, "argv", ["treadle", *arguments]), pytest.raises(SystemExit) as ended:
        runpy.run_module("treadle", run_name="__main__")
    assert ended.value.code == 0


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def logged(folder, log):
    """Each value of a log, by its line and its key, other than times."""
    lines = [json.loads(line) for line in Path(folder, log).read_text().splitlines()]
    return {
        (number, key): value
        for number, line in enumerate(lines, 1)
        for key, value in line.items()
        if "seconds" not in key
    }


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(project(request.param, tmp_path))


def test_all_of_the_interface_is_still_there_and_requires_no_more(release):
    broken = list(broken_promises(read_interface(Path("interface.txt")), interface()))
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("today", "broken"),
    [
        (lambda a, b=0, *, c=0: 0, []),
        (lambda a=0, b=0, c=0, d=0: 0, []),
        (lambda a, b=0: 0, ["f no longer takes [c]"]),
        (lambda a, d=0, b=0, *, c=0: 0, ["f no longer takes [2:b]"]),
        (lambda a, *, b=0, c=0: 0, ["f no longer takes [2:b]"]),
        (lambda a, b, *, c=0: 0, ["f now requires 2:b"]),
        (lambda a, b=0, *, c=0, d: 0, ["f now requires d"]),
    ],
    ids=["same", "wider", "dropped", "moved", "only by name", "lost its default", "new and required"],
)
def test_only_a_change_that_breaks_a_call_is_reported(today, broken):
    released = {"f": parameters(lambda a, b=0, *, c=0: 0)}
    assert list(broken_promises(released, {"f": parameters(today)})) == broken


def test_a_stopped_run_resumes_and_ends_as_it_did_under_the_release(release):
    result = treadle.train("config.yaml")
    events = logged("run", "events.jsonl")
    assert (events[2, "event"], events[2, "step"]) == ("resume", STOPPED_AFTER)
    for log in LOGS:
        ours, theirs = logged("run", log), logged("finished", log)
        assert {line for line, _ in ours} == {line for line, _ in theirs}, log
        for place, value in theirs.items():  # Today's lines may have more keys. Token ids differ by 1 or more.
            assert ours[place] == pytest.approx(value, abs=1e-4), (log, place)
    torch.testing.assert_close(weights(result.model_dir), weights("finished"), atol=1e-5, rtol=0)


def test_export_gives_the_weights_that_the_release_exported(release):
    command("export", "run", "--to", "ours")
    torch.testing.assert_close(weights("ours"), weights("exported"), atol=0, rtol=0)


def test_report_shows_the_stored_steps(release):
    command("report", "run")
    page = Path("run/report.html").read_text()
    assert str(logged("run", "metrics.jsonl")[STOPPED_AFTER, "grad_norm"])[:5] in page


def test_status_says_where_it_stopped(release, capsys):
    command("status", "run", "--json")
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["step"], status["steps"]) == ("stopped", STOPPED_AFTER, 5)
    assert status["reward"] == logged("run", "metrics.jsonl")[STOPPED_AFTER, "reward"]


def make_fixture(release):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(project(release, Path(folder))):
        write_interface(release / "interface.txt", interface())
        train_until_stopped()
        make_the_base_relative(*Path("run").glob("checkpoints/*/checkpoint.json"))
        shutil.copytree("run", release / "run", ignore=shutil.ignore_patterns(".*"))

        command("export", "run", "--to", "exported")
        (release / "exported").mkdir()
        shutil.copy("exported/model.safetensors", release / "exported")

        treadle.train("config.yaml")
        (release / "finished").mkdir()
        for name in [*LOGS, "model/model.safetensors"]:
            shutil.copy(Path("run", name), release / "finished")


def train_until_stopped():
    learn = treadle.Algorithm.step

    def signalled(self, groups, models, step):
        if step == STOPPED_AFTER:
            signal.raise_signal(signal.SIGTERM)
        return learn(self, groups, models, step)

    with mock.patch.object(treadle.Algorithm, "step", signalled), pytest.raises(SystemExit):
        treadle.train("config.yaml")


def make_the_base_relative(path):
    """The checksum is made again as docs/failures.md describes it."""
    manifest = json.loads(path.read_text())
    manifest["run"]["base"] = "base"
    del manifest["sha256"]
    manifest["sha256"] = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    path.write_text(json.dumps(manifest, indent=2) + "\n")


if __name__ == "__main__":
    make_fixture(Path(sys.argv[1]).resolve())
