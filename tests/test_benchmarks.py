"""That the benchmarks compare like with like."""

import json
import sys

import pytest
import torch

from tests import tiny
from tests.conftest import ROOT


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def digits(completion, answer):
    return sum(map(str.isdigit, completion))


@pytest.mark.parametrize(
    ("reply", "scores"),
    [
        ("She made $1,200.00.", (1, 0, 1)),
        ("She made 1200. Or 7.", (0, 0, 0)),
        ("It is 1300-1200", (1, 0, 0)),
        ("It is -1200.", (0, 0, 1)),
        ("So:\n\\boxed{1200}.", (1, 1, 0)),
        ("Nothing.", (0, 0, 0)),
    ],
)
def test_the_graders_of_the_curves(benchmarks, reply, scores):
    from graders import boxed, correct, sentence

    assert tuple(grader(reply, "1,200") for grader in (correct, boxed, sentence)) == scores


def test_commands_that_take_turns_all_end_and_keep_their_own_results(benchmarks):
    from turns import run_in_turns

    program = "import os, sys; n = int(os.environ['N']); print('x' * n); sys.exit(None if n else 'Nothing.')"
    results = run_in_turns([([sys.executable, "-c", program], {"N": n}) for n in ("1000000", "0")])
    assert [(it.returncode, len(it.stdout), it.stderr) for it in results] == [(0, 1_000_001, ""), (1, 1, "Nothing.\n")]


@pytest.mark.trl
def test_given_the_same_samples_both_sides_of_the_curves_train_alike(benchmarks, tmp_path, monkeypatch):
    import curves
    import graders
    import ours
    import theirs
    from trl import GRPOTrainer

    model = tiny.save_model(tmp_path / "model", "qwen3")
    for file in tmp_path.glob("model/tokenizer*"):  # As special tokens, Treadle's rewards would see them and TRL's not.
        file.write_text(file.read_text().replace("think>", "other>"))
    rows = [{"question": f"What is {n * n} + 1?", "answer": f"So:\n#### {n * n + 1}"} for n in range(12)]
    files = ours.write(tmp_path / "questions.jsonl", rows), ours.write(tmp_path / "others.jsonl", rows[:3])
    sizes = "--steps 5 --every 2 --prompts 2 --samples 4 --tokens 24 --lr 3e-3"
    options = curves.parse([*map(str, files), "--model", model, *sizes.split()])
    given = curves.workload_of(options, 1), options, curves.training_rows(options, 1), curves.held_out_rows(options)
    rewards = [graders.correct, digits]
    replies, steps = ours.curve(*given, rewards, tmp_path)
    samples = [json.loads(line) for line in (tmp_path / "run/samples.jsonl").read_bytes().splitlines()]
    models = []

    def replay(trainer, prompt_ids, *_, **__):
        sampling = trainer.generation_config
        assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.repetition_penalty) == (1, 0, 1, 1)
        own = [sample for sample in samples if sample["step"] == trainer.state.global_step + 1]
        own.sort(key=lambda sample: sample["group"])
        assert prompt_ids == [sample["prompt_ids"] for sample in own]
        models.append(trainer.model)
        return [sample["completion_ids"] for sample in own], None, None

    monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", replay)
    their_replies, their_steps = theirs.curve(*given, rewards, str(tmp_path / "theirs"))
    assert their_steps == [pytest.approx(line, rel=1e-3) for line in steps]
    assert max(line["grad_norm"] for line in steps) > 1, "Nothing was clipped."
    assert their_replies == replies and replies[0] != replies[5]
    start, mine, other = (
        torch.nn.utils.parameters_to_vector(it.parameters())
        for it in (tiny.stock(model), tiny.stock(tmp_path / "run/model"), models[-1])
    )
    assert (mine - other).norm() < 1e-3 * (mine - start).norm()
