"""What goes wrong with servers, on a fake one."""

import shutil
import socket
import sys
from pathlib import Path

import pytest

import treadle
from tests.engines.test_contract import SHORT, Rig
from tests.processes import descendants
from treadle.engines.servers.process import ServerProcess
from treadle.errors import WorkerLost


@pytest.fixture
def fake(tmp_path):
    """The overrides that launch it, as a version of SGLang."""

    def install(version="1.0.1"):
        (site := tmp_path / "site" / "sglang").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("fake_server.py"), site / "launch_server.py")
        (info := site.with_name(f"sglang-{version}.dist-info")).mkdir()
        (info / "METADATA").write_text(f"Name: sglang\nVersion: {version}\n")
        (python := tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH={site.parent} exec {sys.executable} "$@"')
        python.chmod(0o755)
        return ["rollout.engine=sglang", f"rollout.python={python}"]

    before = descendants()
    yield install
    assert descendants() <= before


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("dies", r"(?s)ended while it was starting, with exit status 1.*Out of memory"),
        ("hangs", r"(?s)not ready within 3 seconds.*Starting with"),
    ],
)
def test_a_server_that_does_not_start_gives_the_end_of_its_log_without_the_key(fake, tmp_path, fault, message):
    with pytest.raises(treadle.RunError, match=message) as error:
        Rig(tmp_path, *fake(), f"rollout.args.fault={fault}", "rollout.args.some_list=[1, a b]", "ray.timeout=3")
    for text in (str(error.value), (tmp_path / "logs/rollout-0.log").read_text()):
        assert '"admin-api-key": "[key]"' in text and text.count("[key]") == 2 and "'--some-list', '1', 'a b'" in text
    assert text.count("Starting with") == 1


def test_a_server_whose_port_was_taken_starts_again_on_another(fake, tmp_path, monkeypatch):
    start = ServerProcess._start
    ports = []

    def take_the_first_port(self, port, *others):
        if not ports:
            rival.bind(("127.0.0.1", port))
        ports.append(port)
        start(self, port, *others)

    monkeypatch.setattr(ServerProcess, "_start", take_the_first_port)
    with socket.socket() as rival:
        Rig(tmp_path, *fake()).server.close()
    assert len(set(ports)) == 2


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("none", treadle.RunError, "did not load every weight"),
        ("refuses", treadle.RunError, "No such loader"),
        ("crashes", WorkerLost, "Segmentation fault"),
    ],
)
def test_a_sync_that_did_not_take_is_never_served(fake, tmp_path, fault, kind, message):
    rig = Rig(tmp_path, *fake(), f"rollout.args.fault={fault}")
    with pytest.raises(kind, match=message):
        rig.run(rig.sync())
    assert "verified weights" in str(rig.generate(SHORT)[0])
    rig.server.close()


@pytest.mark.parametrize(
    ("version", "options", "message"),
    [
        ("0.5.3", [], r"has version 0.5.3, which is not supported. Install `sglang==1.0.\*`"),
        ("1.0.1", ["rollout.engine=vllm"], "does not have. Install `vllm"),
        ("1.0.1", ["rollout.python=nowhere"], "cannot be run"),
        (
            "1.0.1",
            ["rollout.devices=4", "rollout.tensor=3"],
            "does not divide the 4 devices that it has. Use one of: 1, 2, 4",
        ),
        ("1.0.1", ["rollout.devices=3", "rollout.tensor=3"], "the model has 4 attention heads"),
        ("1.0.1", ["rollout.args.host=0.0.0.0"], "is set by Treadle"),
        ("1.0.1", ["runtime=embedded"], "has a server for an engine"),
        ("1.0.1", ["rollout.urls=http://127.0.0.1:1"], "python is for launching"),
        ("1.0.1", ["rollout.engine=builtin"], "is for a server"),
        ("1.0.1", ["rollout.engine=vllm", "sampling.temperature=0.7", "sampling.top_p=0.9"], "without truncating"),
        ("1.0.1", ["teacher={model: m, engine: vllm, devices: 1}", "sampling.temperature=0.7"], "scores only at 1"),
    ],
)
def test_what_cannot_work_is_refused_before_ray_starts(config, fake, version, options, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(config, [*fake(version), *options])
