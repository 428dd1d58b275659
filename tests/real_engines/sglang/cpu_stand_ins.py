"""What SGLang needs on a CPU beyond `sgl_kernel`. It is loaded as a plugin, and replaces private names."""

import psutil
import torch


def register():
    if torch.cuda.is_available():
        return
    from sglang.srt.managers.scheduler_components import weight_updater
    from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

    ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, *_, **__: torch.empty(dims, dtype=dtype)  # Nothing can be pinned.
    keep_buffers = weight_updater._export_static_state

    def release_weights(model):
        """On a GPU, weights that are released are lost. On a CPU a missing reload would not show."""
        for parameter in model.parameters() if is_synced() else ():
            parameter.data.fill_(torch.nan)
        return keep_buffers(model)

    weight_updater._export_static_state = release_weights


def is_synced():
    """A teacher has real weights, which on a GPU it keeps in host memory."""
    return "dummy" in psutil.Process().parent().cmdline()
