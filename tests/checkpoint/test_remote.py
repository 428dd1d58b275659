"""Checkpoints and the mirror at a URL, on fsspec's store in memory. tests/cli/test_s3.py has a real one."""

import uuid

import pytest
from fsspec.implementations.memory import MemoryFileSystem

import treadle
from treadle.checkpoint.plugin import find_storage
from treadle.checkpoint.remote import RemoteStore
from treadle.checkpoint.store import seal
from treadle.errors import InputError, Superseded
from treadle.records import Progress
from treadle.runs.folder import mirror_of
from treadle.system.urls import Url, file_sizes


@pytest.fixture
def url():
    return Url.parse(f"memory://{uuid.uuid4().hex}")


def add(store, step, sealed=True):
    with store.adding(step) as draft:
        (draft / "model/config.json").write_bytes(b"{}")
        if sealed:
            seal(draft, Progress(step), {})


def test_only_a_folder_with_its_manifest_counts_and_a_corrupt_one_is_kept(url):
    store = RemoteStore(url)
    for step in (1, 2, 3):
        add(store, step, sealed=step < 3)
    assert store.steps() == [1, 2]
    (store.path(2) / "model/config.json").write_bytes(b"[]")
    assert store.newest(lambda checkpoint: checkpoint.step) == 1
    store.tidy(1)
    add(store, 2)
    store.keep_only({2})
    kept = sorted(name.split("/")[-1] for name in file_sizes(url) if name.startswith("checkpoints/step-000002-"))
    assert kept == ["checkpoint.json", "config.json", "config.json", "corrupt.json"] and len(file_sizes(url)) == 4


def test_a_chunk_file_that_did_not_arrive_is_never_committed(url):
    with pytest.raises(OSError, match=r"rank-1 was written, but is not in"), RemoteStore(url).adding(1) as draft:
        (draft / "tensors.json").write_bytes(b'{"w": {"chunks": [{"file": "rank-1"}]}}')
        seal(draft, Progress(1), {})
    assert not file_sizes(url)


@pytest.mark.parametrize("method", ["ls", "cat_file"])
def test_a_store_that_fails_is_neither_empty_nor_corrupt(url, monkeypatch, method):
    add(store := RemoteStore(url), 1)
    monkeypatch.setattr(MemoryFileSystem, method, lambda *_, **__: 1 / 0)
    with pytest.raises((OSError, InputError), match="ZeroDivisionError") as raised:
        store.newest(print)
    assert "corrupt" not in str(raised.value)


def test_the_later_command_has_the_run_and_its_lines_count(url, tmp_path):
    def machine(name, metrics, events):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "metrics.jsonl").write_text(metrics)
        (tmp_path / name / "events.jsonl").write_text(events)
        (mirror := mirror_of(tmp_path / name, url)).claim()
        return mirror

    first, second = machine("first", "1\nlost\n", "a\nb\n"), machine("second", "1\n2\n", "a\nc\n")
    second.send()
    with pytest.raises(Superseded, match="has taken over"):
        first.send()
    first.fetch_logs()
    assert [(tmp_path / f"first/{name}.jsonl").read_text() for name in ("metrics", "events")] == ["1\n2\n", "a\nc\nb\n"]
    machine("second", "1\n2\n3\n", "a\nc\n").fetch_logs()
    assert (tmp_path / "second/metrics.jsonl").read_text() == "1\n2\n3\n"


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ({"to": "s4://bucket"}, "checkpoint.to: s4://bucket: fsspec knows no s4://"),
        ({"to": "oci://bucket"}, "needs a package that is not installed.*ocifs"),
        ({"to": "memory://run"}, "that other processes can reach"),
        ({"to": "run"}, "is output_dir itself"),
        ({"to": "elsewhere", "keep": 0}, "none is ever written"),
        ({"storage": "none.py:make"}, "checkpoint.storage: none.py:make: there is no file"),
        ({"storage": "builtins:len"}, "must return a dict with a writer"),
    ],
)
def test_what_cannot_work_is_refused(resumable, tmp_path, monkeypatch, checkpoint, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        treadle.train(resumable | {"checkpoint": checkpoint})


def test_a_storage_that_would_take_the_url_for_a_path_is_refused(url, tmp_path):
    code = "import torch.distributed.checkpoint as dcp\n"
    code += "make = lambda folder: {'writer': dcp.FileSystemWriter(folder), 'reader': dcp.FileSystemReader(folder)}"
    (file := tmp_path / "plain_storage.py").write_text(code)
    assert find_storage(f"{file}:make", Url.parse(str(tmp_path)))
    with pytest.raises(InputError, match="for a path on this machine"):
        find_storage(f"{file}:make", url)
