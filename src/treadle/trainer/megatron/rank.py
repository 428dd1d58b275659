"""The Megatron back end's parts, put together. Import it through `start`, which first makes a CPU do."""

from megatron.core import parallel_state, tensor_parallel

from treadle.accelerator.device import pick_dtype, prepare_device
from treadle.checkpoint.export import WEIGHTS
from treadle.config.roles import ModelSpec, TrainConfig
from treadle.model import lora
from treadle.model.loading import find_model
from treadle.model.shards import mapped_reader
from treadle.runtime.process_groups import World
from treadle.trainer.backend import recompute
from treadle.trainer.megatron.adapters import adapt
from treadle.trainer.megatron.backend import MegatronBackend
from treadle.trainer.megatron.optimizer import MegatronOptimizer
from treadle.trainer.megatron.state import MegatronState, fill
from treadle.trainer.rank import Rank, TrainerSpec, frozen_models


class MegatronRank(Rank):
    def __init__(self, spec: TrainerSpec, world: World) -> None:
        train = spec.train
        device = prepare_device()
        dtype = pick_dtype(spec.model.precision, device)
        _make_groups(train)

        def load(model: ModelSpec, frozen: bool = True) -> MegatronBackend:
            backend = MegatronBackend(find_model(model.name, model.trust_remote_code), train, dtype, device, world)
            fill(backend.shards() if frozen else backend.tower_shards(), mapped_reader(model.name))
            return backend

        backend = load(spec.model, frozen=bool(train.lora))
        source = find_model(spec.model.name, spec.model.trust_remote_code)
        initial = lora.initial_factors(backend.skeleton, train.lora, spec.seed) if train.lora else {}
        adapters = adapt(backend.model, backend.held, initial, train.lora) if train.lora else []
        if spec.replays_routing:
            backend.replay_routers()
        if train.activation_checkpointing is True:
            recompute(backend.model.decoder.layers)
        optimizer = MegatronOptimizer(backend.model, adapters or backend.held, spec.optimizer, world)
        backend.wrapped = optimizer.ddp
        # Into the masters, so that none of the checkpoint's digits are lost.
        masters = [shard for shard in optimizer.shards() if shard.name.startswith(WEIGHTS)]
        fill(masters, (lambda name, _: initial[name]) if initial else mapped_reader(spec.model.name))
        optimizer.loaded()
        factors = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in initial.items()}
        state = MegatronState(backend, adapters, optimizer, train.lora, factors)
        super().__init__(spec, source, backend, optimizer, state, frozen_models(spec, backend, load), world)


def _make_groups(train: TrainConfig) -> None:
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=train.tensor,
        pipeline_model_parallel_size=train.pipeline,
        context_parallel_size=train.context,
        expert_model_parallel_size=train.expert,
        expert_tensor_parallel_size=1,
        create_gloo_process_groups=False,  # Those would not sleep.
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # Nothing draws from it, but its layers ask for it.
