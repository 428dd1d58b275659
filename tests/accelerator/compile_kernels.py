"""Compiles every kernel for a GPU that need not be there, as its own wrapper launches it. Usage: ARCHITECTURE DTYPE.

It prints a JSON line for each: its name, its shared memory, and whether it moves 16 bytes at a time.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from treadle.accelerator.kernels import head, layers, paged_attention, sampling

WIDE = r"(ld|st)\.global\S*\.v4\.b32|cp\.async\S* .*, (16|0x10)\b"


def launch_everything(dtype):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    def ids(*shape):
        return torch.zeros(shape, dtype=torch.int64)

    # As Qwen3-4B decodes and prefills; then heads as wide as Gemma's, with all that a layer can ask for.
    # A tile has half the queries in fp32.
    for heads, width, queries, options in [
        (32, 128, (1, 16), {}),
        (16, 256, (32,), {"softcap": 50.0, "sinks": empty(16)}),
    ]:
        work = [paged_attention.Tiles(ids(5, 8), most * 2 // dtype.itemsize or 1, 4) for most in queries]
        table = empty(9, 4096, dtype=torch.int32)
        paged_attention.attend(empty(8, heads, width), (8, width), ids(2), table, ids(8), work, 0.1, **options)
    paged_attention.write_cache(empty(8, 8, 128), empty(8, 8, 128), ids(2), ids(8))
    sampling.sample(empty(8, 151936, dtype=torch.float32), ids(5, 8), ids(8), 256)
    layers.rms_norm(empty(8, 2560), layers.Norm(empty(2560), 1e-6, 0.0))
    for norm in (None, layers.Norm(empty(128), 1e-6, 1.0)):
        layers.rotary(empty(8, 32, 128), empty(8, 128), empty(8, 128), norm)
    for gelu in (False, True):
        layers.gated(empty(8, 9728), empty(8, 9728), gelu)
    for tokens, weight, bias in [(8, empty(32, 1536, 2048).mT, None), (512, empty(32, 2880, 576), empty(32, 576))]:
        routes = layers.ExpertRoutes(ids(4 * tokens), ids(33))
        layers.grouped_matmul(empty(tokens, weight.shape[1]), weight, bias, routes)
    for form in [head.Form(None, 1.0, None, 1.0), head.Form(empty(4096), 0.5, 30.0, 0.7)]:
        head.moments(empty(9, 4096), ids(9), form)
        head.to_gradient(empty(9, 4096), ids(9), form, empty(4, 9, dtype=torch.float32))


def main(architecture, dtype):
    amd, run = architecture.startswith("gfx"), triton.JITFunction.run
    target = GPUTarget("hip", architecture, 64) if amd else GPUTarget("cuda", int(architecture), 32)
    assembly, moves = ("amdgcn", r"(load|store)_dwordx4") if amd else ("ptx", WIDE)

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        wide = re.search(moves, kernel.asm[assembly])
        print(json.dumps({"name": self.__name__, "shared": kernel.metadata.shared, "wide": bool(wide)}))

    absent = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(absent)
    triton.JITFunction.run = compile_only
    launch_everything(getattr(torch, dtype))


if __name__ == "__main__":
    main(*sys.argv[1:])
