"""Every check, by name, in the order in which they run."""

from functools import partial

from treadle.doctor import one_device, several_devices
from treadle.doctor.models import FAMILIES
from treadle.doctor.runner import Check

CHECKS: dict[str, Check] = {
    "machine": one_device.machine,
    "CPU matmul": one_device.cpu_matmul,
    **{
        f"{check.__name__} of {family} in {precision}": partial(check, family, precision)
        for check in (one_device.decoding, one_device.gradients)
        for precision in ("bf16", "fp32")
        for family in FAMILIES
    },
    "compiled layers": one_device.compiled,
    "offload": one_device.offload,
    "a whole run": one_device.whole_run,
    "CUDA IPC": several_devices.cuda_ipc,
    "NCCL and sleep": several_devices.collectives,
    "weight sync, colocated": partial(several_devices.weight_sync, True),
    "weight sync, apart": partial(several_devices.weight_sync, False),
    "tensor-parallel decoding": several_devices.split_engine,
    "Megatron's pipeline": several_devices.megatron_pipeline,
}
