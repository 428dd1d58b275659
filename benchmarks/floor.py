"""The least time that a step could take: the matmul FLOPs that it needs, at the machine's best matmul rate."""

import time

import torch
import torch.nn.functional as F
import workloads

from treadle.accelerator.device import pick_device, synchronize
from treadle.launch.plan.sizes import measure
from treadle.model.loading import find_model


def flops(name, model, rows, sampled):
    """Each prompt counts once, and the head only for sampled tokens. Sampling is one pass, and training three."""
    workload, source = workloads.WORKLOADS[name], find_model(model)
    prompt = workload.prompts * sum(len(workloads.encode(source.tokenizer, row["prompt"])) for row in rows) / len(rows)

    def one_pass(sizes):
        keys = (prompt / workload.prompts + sampled / workload.prompts / workload.samples) / 2
        attention = 2 * keys * sizes.shape.hidden_size * sizes.layers
        return 2 * ((sizes.parameters - sizes.ends + attention) * (prompt + sampled) + sizes.head * sampled)

    teacher = one_pass(measure(find_model(workload.teacher))) if workload.teacher else 0
    return one_pass(measure(source)) * (1 if name == "generate" else 4) + teacher


def rate(precision):
    """FLOPs a second, of the faster library on large square matrices, at its best of several tries."""
    device, size = pick_device(), 8192 if torch.cuda.is_available() else 1536
    matrix = torch.rand(size, size, device=device, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    ways = [F.linear]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        ways.append(lambda x, y: torch.ops.mkldnn._linear_pointwise(x, y, None, "none", [], ""))

    def seconds(multiply):
        start = time.perf_counter()
        multiply(matrix, matrix)
        synchronize(device)
        return time.perf_counter() - start

    return 2 * size**3 / min(seconds(multiply) for multiply in ways * 10)
