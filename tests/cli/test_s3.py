"""The command, with its data and its checkpoints on a real S3 server. Either may be killed."""

import os
import random
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
import yaml

import treadle
from tests import seaweedfs, tiny
from tests.cli.test_commands import TREADLE
from tests.cli.test_kills import RUN, command, result
from tests.launch.test_resume import assert_identical, unbroken
from tests.launch.test_train import weights
from tests.processes import eventually
from treadle.checkpoint.remote import RemoteStore
from treadle.checkpoint.store import open_checkpoint
from treadle.checkpoint.tensors import Stored
from treadle.system.urls import Url, file_sizes

pytestmark = [pytest.mark.s3, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_", "RAY_ADDRESS"))]:
            patch.delenv(name)
        for name, value in seaweedfs.VARIABLES.items():
            patch.setenv(name, value)
        server = seaweedfs.Seaweed(tmp_path_factory.mktemp("s3"))
        try:
            server.start()
            yield server
        finally:
            server.kill()


@pytest.fixture
def url(server, resumable, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = Url.parse(f"s3://bucket/{tmp_path.name}")
    (url / "data/train.jsonl").upload(Path(resumable["data"]["train"]))
    Path("rewards.py").write_text("def size(completion): return len(completion.encode())")
    resumable |= {"rewards": ["rewards.py:size"], "steps": 100, "eval": {"every": 6}}
    resumable |= {"data": {"train": f"{url}/data/*.jsonl", "eval": f"{url}/data/train.jsonl"}}
    Path("c.yaml").write_text(yaml.safe_dump(resumable | {"checkpoint": {"every": 2, "keep": 1, "to": str(url)}}))
    return url


def expected(*overrides):
    return unbroken(yaml.safe_load(Path("c.yaml").read_text()), *overrides)


def until(process, server, url, pattern):
    """Until an object appears whose name matches, or is written again."""

    def present():
        found = server.client.find(str(url), detail=True)
        return {(name, it["ETag"]) for name, it in found.items() if re.search(pattern, name)}

    before = present()
    while not present() - before:
        assert process.poll() is None
        time.sleep(0.002)


def newest_whole(url):
    """Reads every byte of all that has a manifest."""
    store = RemoteStore(url)
    for step in store.steps():
        stored = Stored(open_checkpoint(store.path(step)).path)
        assert stored.whole("updates") == step and all([stored.whole(name).numel() for name in stored.specs])  # noqa: C419
    return max(store.steps(), default=0)


def events():
    return [line["event"] for line in tiny.read_rows(RUN / "events.jsonl")]


def test_twenty_kills_lose_nothing_on_this_machine_or_a_new_one(server, url):
    rng, saved, partial = random.Random(0), 0, 0
    moments = [r"\.owner", r"model/config\.json", "rank-", r"tensors\.json", "metrics", r"checkpoint\.json", None]
    for moment in [moments[5], *rng.sample(3 * moments, 19)]:
        with command() as process:
            until(process, server, url, moment or moments[5])
            time.sleep(rng.uniform(0, 0.01 if moment else 0.5))
        assert saved <= (saved := newest_whole(url))
        names = file_sizes(url / "checkpoints")
        partial += any(f"{name.split('/')[0]}/checkpoint.json" not in names for name in names)
        if rng.random() < 0.5:
            shutil.rmtree(RUN)
    treadle.train("c.yaml")
    assert_identical(result(), expected())
    assert partial >= 5 and not {"corrupt_checkpoint", "failed_checkpoint"} & set(events())
    assert {name[:11] for name in file_sizes(url / "checkpoints")} == {"step-000100"}


def test_a_store_that_dies_in_the_middle_of_a_save_is_waited_for(server, url):
    with command("steps=12") as process:
        until(process, server, url, r"checkpoint\.json")
        until(process, server, url, r"model/config\.json")
        server.kill()
        try:
            refused = subprocess.run([TREADLE, "train", "c.yaml", "output_dir=new"], capture_output=True, text=True)
            assert refused.returncode == 2 and f"{url} cannot be reached" in refused.stderr and not Path("new").exists()
            eventually(lambda: "failed_checkpoint" in events(), 600)
            assert process.poll() is None
        finally:
            server.start()
        assert process.wait(600) == 0
    assert newest_whole(url) == 12
    shutil.rmtree(RUN)
    treadle.train("c.yaml", ["steps=12"])
    assert_identical(result(), expected("steps=12"))


def test_two_ranks_upload_in_parts_and_one_reads_it_back(url, tmp_path):
    model = tiny.save_model(tmp_path / "large", "llama", intermediate_size=70_000)  # Over 50 MB for each rank.
    options = [f"model={model}", "steps=1", "batch={prompts: 1, samples: 2}"]
    ours = treadle.train("c.yaml", [*options, "train.devices=2", "ray.device=cpu"])
    assert sum(size > 60 << 20 for size in file_sizes(url).values()) == 2
    subprocess.run([TREADLE, "export", str(url), "--to", "export"], check=True)
    torch.testing.assert_close(weights(Path("export")), weights(ours.model_dir), atol=0, rtol=0)


def test_a_wrong_key_is_named_before_any_work(url):
    wrong = os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    done = subprocess.run([TREADLE, "train", "c.yaml"], env=wrong, capture_output=True, text=True)
    assert done.returncode == 2 and f"{url} cannot be reached: PermissionError" in done.stderr
