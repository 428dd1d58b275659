"""The Megatron back end's parts, put together. Import it through `start`, which first makes a CPU do."""

import torch
from megatron.core import parallel_state, tensor_parallel

from treadle.accelerator.device import pick_dtype, prepare_device
from treadle.checkpoint.export import WEIGHTS
from treadle.config import Config
from treadle.model import lora
from treadle.model.loading import empty_model
from treadle.model.source import find_model
from treadle.runtime.process_groups import World
from treadle.trainer.backend import recompute
from treadle.trainer.learner import LocalLearner
from treadle.trainer.megatron.adapters import adapt
from treadle.trainer.megatron.backend import MegatronBackend
from treadle.trainer.megatron.optimizer import MegatronOptimizer
from treadle.trainer.megatron.state import MegatronState, fill, parameter_shards, reading
from treadle.trainer.rank import Rank
from treadle.trainer.scorer import LocalScorer, frozen_models


class MegatronRank(Rank):
    def __init__(self, config: Config, steps: int, world: World) -> None:
        train, dtype = config.train, pick_dtype(config.precision, device := prepare_device())
        _make_groups(config)

        def load(name: str, frozen: bool = True) -> MegatronBackend:
            backend = MegatronBackend(find_model(name), train, dtype, device, world)
            if frozen:
                with reading(name) as whole:
                    fill(parameter_shards(backend.held), whole)
            return backend

        backend, skeleton = (
            load(config.model, frozen=bool(train.lora)),
            empty_model(find_model(config.model), torch.float32),
        )
        initial = lora.initial_factors(skeleton, train.lora, config.seed) if train.lora else {}
        adapters = adapt(backend.model, backend.held, initial, train.lora) if train.lora else []
        if config.algorithm.router_replay != "none":
            backend.replay_routers()
        if train.activation_checkpointing is True:
            recompute(backend.model.decoder.layers)
        optimizer = MegatronOptimizer(backend.model, adapters or backend.held, config.optimizer, world)
        backend.wrapped = optimizer.ddp
        with reading(config.model) as whole:  # Into the masters, so that none of the checkpoint's digits are lost.
            masters = [shard for shard in optimizer.shards() if shard.name.startswith(WEIGHTS)]
            fill(masters, (lambda shard: initial[shard.name.removeprefix(WEIGHTS)]) if initial else whole)
        optimizer.loaded()
        factors = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in initial.items()}
        state = MegatronState(skeleton, backend.held, adapters, optimizer, train.lora, factors)
        scorer = LocalScorer(backend, config.sampling.temperature)
        learner = LocalLearner(scorer, optimizer, state, config.optimizer, steps, train.offload is True)
        super().__init__(learner, frozen_models(config.portable, backend, load), dtype, world)


def _make_groups(config: Config) -> None:
    train = config.train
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
