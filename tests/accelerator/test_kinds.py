"""The names of each kind of accelerator, against torch's and Ray's own."""

import importlib
import inspect
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from treadle import InputError
from treadle.accelerator import device, kinds
from treadle.compat.torch import bare_group


@pytest.mark.parametrize(
    ("kind", "module", "manager"),
    [
        (kinds.CUDA, "nvidia_gpu", "NvidiaGPU"),
        (kinds.ROCM, "amd_gpu", "AMDGPU"),
        (kinds.XPU, "intel_gpu", "IntelGPU"),
        (kinds.NPU, "npu", "NPU"),
    ],
)
def test_ray_and_torch_have_the_same_names(kind, module, manager):
    pytest.importorskip("ray")
    theirs = getattr(importlib.import_module(f"ray._private.accelerators.{module}"), f"{manager}AcceleratorManager")
    assert (kind.resource, kind.visible) == (theirs.get_resource_name(), theirs.get_visible_accelerator_ids_env_var())
    if kind is not kinds.NPU:  # torch_npu registers its own.
        assert dist.Backend.default_device_backend_map[kind.type] == kind.backend


@pytest.mark.parametrize("kind", [kinds.CUDA, kinds.XPU, kinds.MPS], ids=lambda it: it.type)
def test_torch_has_each_function_that_is_called(kind):
    called = {"is_available", "device_count", "empty_cache"}
    if kind is kinds.MPS:
        called |= {"current_allocated_memory", "recommended_max_memory"}
    else:
        called |= {"get_device_name", "get_device_properties", "is_initialized"}
        called |= {"mem_get_info", "memory_allocated", "memory_reserved"}
        assert "including_emulation" in inspect.signature(kind.module.is_bf16_supported).parameters
    assert called <= set(dir(kind.module))


@pytest.mark.parametrize(
    ("built", "hip", "expected"),
    [
        (None, None, "CUDA"),
        ("cuda", None, "CUDA"),
        ("cuda", "7.1", "ROCM"),
        ("xpu", None, "XPU"),
        ("mps", None, "CUDA"),
    ],
)
def test_the_kind_is_that_of_the_build(built, hip, expected, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: built and torch.device(built))
    monkeypatch.setattr(torch.version, "hip", hip)
    assert kinds.accelerator() is getattr(kinds, expected)


def test_a_child_is_given_devices_by_the_kinds_own_variable(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    assert device.visible_gpus() == ("0", "1")
    monkeypatch.setenv("ZE_AFFINITY_MASK", "4, 6")
    assert device.visible_gpus() == ("4", "6")


def test_mps_is_used_only_on_request(monkeypatch):
    for value, cause in [("mps", "finds no Apple GPU"), ("tpu", "can only be mps")]:
        monkeypatch.setenv("TREADLE_DEVICE", value)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        with pytest.raises(InputError, match=cause):
            kinds.accelerator()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setenv("TREADLE_DEVICE", "mps")
    assert kinds.accelerator() is kinds.MPS


def test_a_back_end_that_is_registered_as_torch_npu_registers_hccl(monkeypatch):
    names, plugins = [], dist.Backend._plugins

    def create(asked, _):
        names.append(asked.group_id)
        return dist.ProcessGroupGloo(asked.store, asked.group_rank, asked.group_size, asked.timeout)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setitem(plugins, "HCCL", dist.Backend._BackendPlugin(create, True))
    store, values = dist.HashStore(), [torch.ones(1), torch.ones(1)]

    def add(rank):
        bare_group("hccl", store, rank, 2, torch.device("cpu"), timedelta(seconds=60), None).allreduce(
            values[rank]
        ).wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(add, range(2)))
    assert values == [2, 2] and names[0] == names[1] != ""
