"""The manager, a real writer process and the format, with a few plain tensors for a trainer."""

import json
import resource
import shutil
import signal
from contextlib import closing

import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.processes import alive, eventually, running
from treadle.checkpoint.manager import CheckpointManager, Contents
from treadle.checkpoint.saver import CheckpointSaver
from treadle.checkpoint.store import CheckpointStore, Corrupt, open_checkpoint
from treadle.checkpoint.tensors import Shard, Stored
from treadle.config.schema import CheckpointConfig
from treadle.errors import InputError
from treadle.records import Position, Progress
from treadle.runs.logs import Logs


class Trainer(CheckpointSaver):
    def __init__(self, count=2, device="cpu"):
        self.tensors = {f"w{n}": torch.ones(40, 50, device=device) for n in range(count)}

    def shards(self):
        return [Shard(name, (40, 50), (0, 0), tensor) for name, tensor in self.tensors.items()]

    def loaded(self):
        pass

    def fill(self, value):
        for tensor in self.tensors.values():
            tensor.fill_(value)


def manager_of(trainer, folder, silence=60, **config):
    contents = Contents({}, {"config.json": b"{}"})
    return CheckpointManager(
        CheckpointConfig(**config), silence, CheckpointStore(folder), trainer, contents, Logs(folder)
    )


def save(manager, trainer, step, meanwhile=lambda: None):
    trainer.fill(step)
    manager.stage(Progress(step, Position(step, (0,)), {"loop": {"at": step}}))
    manager.write()
    meanwhile()
    manager.finish()


def restored(folder):
    trainer = Trainer()
    progress = manager_of(trainer, folder).restore()
    step = progress.step
    assert progress == Progress(step, Position(step, (0,)), {"loop": {"at": step}})
    assert all((tensor == step).all() for tensor in trainer.tensors.values())
    return step


def writer():
    return eventually(lambda: running("treadle.checkpoint.writer"))[0]


@pytest.fixture(scope="module")
def trainer():
    """Its writer serves several tests, since one takes seconds to start."""
    with closing(Trainer()) as trainer:
        yield trainer


def test_what_is_saved_is_the_state_when_it_was_staged(trainer, tmp_path):
    save(manager := manager_of(trainer, tmp_path), trainer, 1)
    (held := writer()).suspend()
    save(manager, trainer, 2, lambda: (trainer.fill(9), held.resume()))
    assert restored(tmp_path) == 2 and writer() == held
    assert load_file(tmp_path / "checkpoints/step-000002/rank-00000.safetensors")["w1"].unique().tolist() == [2]


def test_a_run_that_saves_midway_has_its_buffer_before_the_first_save(tmp_path):
    with closing(Trainer()) as trainer:
        manager = manager_of(trainer, tmp_path, every=5)
        for manager.steps, early in ((5, False), (6, True)):
            manager.restore()
            assert bool(buffer := trainer._staging) == early
        trainer.stage()
        assert trainer._staging is buffer and buffer.buffer.bytes[:8000].view(torch.float32).unique().tolist() == [1]


def test_a_failed_save_is_reported_and_loses_nothing_and_the_next_works(trainer, tmp_path, caplog):
    save(manager := manager_of(trainer, tmp_path, keep=1), trainer, 1)
    trainer.stop_writing()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # Each new writer inherits it.
    try:
        save(manager, trainer, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "The checkpoint of step 2 failed: OSError: [Errno 27] File too large. Training goes on" in caplog.text
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"] and restored(tmp_path) == 1
    save(manager, trainer, 3)
    assert CheckpointStore(tmp_path).steps() == [3] and restored(tmp_path) == 3


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "froze")])
def test_a_lost_writer_is_replaced_and_its_save_redone(trainer, tmp_path, caplog, number, cause):
    save(manager := manager_of(trainer, tmp_path, silence=2), trainer, 1)
    (lost := writer()).send_signal(number)
    save(manager, trainer, 2)
    assert f"Its writer {cause}" in caplog.text and restored(tmp_path) == 2 and not alive(lost.pid)


def test_a_save_that_misses_its_deadline_leaves_the_last_good_one(trainer, tmp_path, caplog):
    save(manager_of(trainer, tmp_path, keep=1), trainer, 1)
    writer().suspend()
    save(manager_of(trainer, tmp_path, keep=1, timeout=1), trainer, 2)
    assert "not written within checkpoint.timeout" in caplog.text and restored(tmp_path) == 1


@pytest.fixture(scope="module")
def two_saved(trainer, tmp_path_factory):
    manager = manager_of(trainer, folder := tmp_path_factory.mktemp("saved"))
    for step in (1, 2, 3):
        save(manager, trainer, step)
    return folder


@pytest.fixture
def folder(two_saved, tmp_path):
    return shutil.copytree(two_saved, tmp_path / "run")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_damage_to_any_file_is_found(folder, data):
    checkpoint = folder / "checkpoints/step-000003"
    path = data.draw(st.sampled_from(sorted(path for path in checkpoint.rglob("*") if path.is_file())))
    sound = path.read_bytes()
    at = data.draw(st.integers(0, len(sound) - 2))
    flipped = sound[:at] + bytes([sound[at] ^ 0x40]) + sound[at + 1 :]
    damaged = data.draw(st.sampled_from([sound[:at], flipped, None]))
    path.unlink() if damaged is None else path.write_bytes(damaged)
    try:
        with pytest.raises(Corrupt, match=path.name):
            stored = Stored(open_checkpoint(checkpoint).path)
            [stored.whole(name) for name in stored.specs]
    finally:
        path.write_bytes(sound)


def damage(checkpoint):
    (path := checkpoint / "rank-00000.safetensors").write_bytes(path.read_bytes()[:-4] + bytes(4))


def test_a_corrupt_checkpoint_is_named_and_kept_and_the_one_before_is_used(folder, caplog):
    damage(folder / "checkpoints/step-000003")
    assert restored(folder) == 2 and "step-000003 is corrupt: w1 in rank-00000.safetensors" in caplog.text
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["corrupt-1-step-000003", "step-000002"]


def test_with_no_sound_checkpoint_nothing_is_touched(folder):
    for checkpoint in (folder / "checkpoints").iterdir():
        damage(checkpoint)
    with pytest.raises(InputError, match=r"step-000003 is corrupt.*step-000002 is corrupt.*No earlier one"):
        restored(folder)
    assert CheckpointStore(folder).steps() == [2, 3]


def test_a_newer_format_is_refused_and_not_passed_over(folder):
    (folder / "checkpoints/step-000003/checkpoint.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(InputError, match="has checkpoint format 3, and this Treadle reads formats up to 2"):
        restored(folder)


def test_another_models_tensors_are_refused(folder):
    with pytest.raises(InputError, match=r"needs w2 of \(40, 50\), but .* has no such tensor"):
        manager_of(Trainer(3), folder).restore()


def test_the_writer_stays_flat_over_many_saves_of_many_tensors(trainer, tmp_path):
    trainer.stop_writing()
    with closing(Trainer(1200)) as large:
        manager, usage = manager_of(large, tmp_path), []
        for step in range(1, 13):
            save(manager, large, step)
            usage.append((writer().memory_info().rss, writer().num_fds() + psutil.Process().num_fds()))
    assert manager.saved == 12 and usage[-1][0] - usage[3][0] < 4 << 20 and usage[-1][1] == usage[3][1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_staging_from_each_device_and_without_linuxs_memory_files(tmp_path, monkeypatch, device):
    if device == "cpu":
        monkeypatch.delattr("os.memfd_create", raising=False)
    with closing(Trainer(device=device)) as trainer:
        save(manager_of(trainer, tmp_path), trainer, 1)
    assert restored(tmp_path) == 1
