"""Images in the engine and the trainer, against the stock forward pass on their pixel values."""

import copy
import io
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers
from torch import Tensor

from treadle.config import load_config
from treadle.config.roles import RolloutConfig
from treadle.doctor.models import SHAPE, WINDOWS, save_tokenizer, tiny_run
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.images import open_image, with_placeholders
from treadle.launch.specs import trainer_spec
from treadle.model.loading import find_model
from treadle.records import Request
from treadle.system.threads import Background
from treadle.trainer.torch.rank import TrainerRank

_TOWER = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 2, "initializer_range": 0.1}
_M_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}}
# Between them: M-RoPE, features that join after the first layer, and tokens that attend both ways.
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_vl": {
        "text_config": SHAPE | _M_ROPE,
        "vision_config": _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]},
    },
    "gemma3": {
        "text_config": SHAPE | WINDOWS,
        "vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16},
        "mm_tokens_per_image": 16,
    },
}


def largest_gap(family: str, folder: Path) -> float:
    """Of the engine's and the trainer's log-probabilities from the stock ones, in fp32."""
    model = folder / family
    stock = _save_model(model, family)
    reader = find_model(str(model)).image_reader({})
    assert reader
    file = io.BytesIO()
    PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)).save(file, "png")
    token, _ = reader.read(file.getvalue(), 20, 12)
    config = load_config(tiny_run(folder, "unused"), [f"model={model}", "precision=fp32"])
    rank = TrainerRank(trainer_spec(config, steps=1))
    with closing(Background()) as background:
        engine = BuiltinEngine(rank.policy, str, RolloutConfig(max_running=8), 128, background)
        turn = background.run(engine.generate(Request("", (5, 6, *[token] * token.image.tokens, 7, 8), 0, 3)))
    tokens = torch.tensor([with_placeholders(turn.context + turn.ids[:-1])])
    inputs: dict[str, Tensor] = dict(reader.processor(open_image(file.getvalue()), return_tensors="pt"))
    inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (tokens == reader.placeholder).int()
    expected = stock(input_ids=tokens, **inputs).logits[0, -3:].log_softmax(1)[range(3), list(turn.ids)]
    return (torch.tensor(np.array([turn.logprobs, rank.score([turn]).logprob])) - expected).abs().max().item()


def _save_model(folder: Path, family: str) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(FAMILIES[family]))
    config.image_token_id = 1
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        if not weight.any():  # Such as Gemma's projector, which would hide the image.
            weight.normal_(0, 0.1)
    model.save_pretrained(folder)
    save_tokenizer(folder, SHAPE["vocab_size"])
    if family == "gemma3":
        transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    else:
        transformers.Qwen2VLImageProcessorPil(patch_size=2, min_pixels=16).save_pretrained(folder)
    return model
