"""Whole runs of configs in ms-swift's form, on the kinds of model that its examples use."""

from pathlib import Path

import pytest

import treadle
from tests import tiny, tiny_vision
from tests.launch.test_images import changed
from treadle.config import load_config

pytestmark = pytest.mark.parallel

PLUGINS = """
from swift.rewards import ORM, orms

class Ascii(ORM):
    def __call__(self, completions, solution, **kwargs):
        return [sum(map(str.isascii, text)) / 8 for text in completions]

orms["ascii"] = Ascii
"""
ENVIRONMENT = """
class Again:
    def reset(self, row):
        return None

    def step(self, reply):
        return "Try again.", 0.0, False
"""
SHARED = """
dataset: rows.jsonl
global_batch_size: 4
max_completion_length: 6
num_train_epochs: 1
temperature: 1.0
lr: 1e-3
report_to: none
use_vllm: false
"""
PICTURES = """
rlhf_type: grpo
external_plugins: plugins.py
reward_funcs: [ascii, format]
system: system.txt
num_generations: 2
steps_per_generation: 2
max_pixels: 32
colocate_groups: [[train, rollout]]
sleep_level: 0
train: {gpus: 2, tuner_type: lora, tensor_model_parallel_size: 2}
rollout: {gpus: 2}
"""
TWO_TURNS = """
rlhf_type: gkd
lmbda: 1
gkd_logits_topk: 16
multi_turn_scheduler: theirs
max_turns: 2
train: {gpus: 2, tuner_type: lora, tensor_model_parallel_size: 2}
rollout: {gpus: 1}
"""


def write_inputs(folder):
    """Every other row has a picture."""
    rows = [{"messages": [{"role": "user", "content": f"Why {n}?"}], "solution": "So."} for n in range(8)]
    for seed, row in enumerate(rows[::2]):
        tiny_vision.picture(seed).save(folder / f"{seed}.png")
        row["images"] = [f"{seed}.png"]
    tiny.write_rows(folder / "rows.jsonl", rows)
    for name, text in {"plugins.py": PLUGINS, "environment.py": ENVIRONMENT, "system.txt": "Think."}.items():
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("family", "text", "overrides"),
    [
        pytest.param("qwen2_5_vl", PICTURES, [], id="pictures"),
        pytest.param("qwen3_5", TWO_TURNS, ["teacher_model=teacher", "environment=environment.py:Again"], id="gkd"),
    ],
)
def test_adapters_train_on_megatron(cluster, model_of, family, text, overrides, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
    tiny_vision.save_model(tmp_path / "teacher", family, seed=1)
    Path("swift.yaml").write_text(SHARED + text)
    config = load_config("swift.yaml", [f"model={model_of(family)}", "steps=2", "ray.device=cpu", *overrides])
    assert (config.train.backend, config.train.tensor) == ("megatron", 2)
    result = treadle.train(config)
    assert [line["step"] for line in result.metrics] == [1, 2]
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in result.metrics)
    trained = changed(result.model_dir, model_of(family))
    assert trained and not any("visual" in name for name in trained)
