"""The check of speculative decoding."""

from contextlib import closing
from pathlib import Path

import torch

from treadle.accelerator.device import pick_device
from treadle.config.roles import RolloutConfig
from treadle.doctor.models import stock_logprobs, stock_model, tiny_model
from treadle.doctor.runner import Failed, within
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.model.loading import find_model, load_policy
from treadle.records import Request
from treadle.system.threads import Background

LENGTH = 8


def speculative(folder: Path) -> str:
    """A request that is made again is drafted from its first answer, and must get that answer in fewer passes."""
    model, request = tiny_model(folder, "qwen3"), Request("", (5, 6, 7), 0, LENGTH)
    policy = load_policy(find_model(model), torch.float32, pick_device())
    with closing(Background()) as background:
        engine = BuiltinEngine(policy, str, RolloutConfig(max_running=8, speculate=True), 128, background)
        first, passes = background.run(engine.generate(request)), engine.passes
        second = background.run(engine.generate(request))
    if second.ids != first.ids:
        raise Failed("drafts changed a sample")
    if engine.passes - passes >= passes:
        raise Failed("no draft was accepted")
    gaps = torch.tensor(second.logprobs) - stock_logprobs(stock_model(model), second.context, second.ids, 1.0).detach()
    return within("the largest gap to transformers", gaps.abs().max().item(), 1e-3)
