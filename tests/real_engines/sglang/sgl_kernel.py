"""Stands in for SGLang's compiled kernels, which its wheel has only for GPUs. Any of them raises if it is called."""

import importlib.abc
import importlib.util
import sys

import torch

__path__ = []
_OPS = torch.library.Library("sgl_kernel", "FRAGMENT")


class _Missing:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, name):
        return __getattr__(name)

    def __call__(self, *_, **__):
        raise NotImplementedError(f"sgl_kernel's {self._name} is not built for a CPU.")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Missing(name)


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        return importlib.util.spec_from_loader(name, self, is_package=True) if name.startswith("sgl_kernel.") else None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


def _hashes(seeds, positions, columns):
    """Seeded sampling needs a good hash of each (seed, position, column), and any will do."""
    rows = []
    for key in zip(seeds.tolist(), positions.tolist(), strict=True):
        generator = torch.Generator().manual_seed(hash(key) % 2**32)
        rows.append(torch.randint(2**32, (len(columns),), generator=generator))
    return torch.stack(rows).to(torch.uint32)


sys.meta_path.append(_Submodules())
_OPS.define("murmur_hash32_cpu(Tensor seed, Tensor positions, Tensor columns) -> Tensor")
_OPS.impl("murmur_hash32_cpu", _hashes, "CPU")
