"""The way in. megatron-core is imported only in a trainer's worker, and only after this."""

import warnings

from treadle.accelerator.rehearsal import rehearse_megatron
from treadle.compat import megatron
from treadle.config.roles import TrainConfig
from treadle.runtime.process_groups import World
from treadle.trainer.rank import Rank, TrainerSpec


def environment(config: TrainConfig) -> dict[str, str]:
    """For a trainer's workers. Tensor parallelism overlaps its collectives only if kernels start in order."""
    return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if config.backend == "megatron" and config.tensor > 1 else {}


def start_rank(spec: TrainerSpec) -> Rank:
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # Megatron still uses them.
    with warnings.catch_warnings(action="ignore"):  # It names each optional library that it lacks.
        rehearse_megatron()
        megatron.define_missing_names()
        from treadle.trainer.megatron.rank import MegatronRank

        assert World.current is not None
        return MegatronRank(spec, World.current)
