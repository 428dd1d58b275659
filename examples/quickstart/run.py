"""The quickstart: writes the data, trains, and shows answers before and after. Arguments are config overrides."""

import itertools
import json
import sys
from pathlib import Path

import make_data

import treadle

DATA = Path("runs/quickstart-data")


def unused_folder() -> Path:
    names = itertools.chain(["quickstart"], (f"quickstart-{number}" for number in itertools.count(2)))
    return next(folder for name in names if not (folder := Path("runs", name)).exists())


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def show(result: treadle.Result) -> None:
    first, last = result.evals[0], result.evals[-1]
    questions = [row["messages"][-1]["content"] for row in read(DATA / "test.jsonl")]
    answers = {(s["step"], s["group"]): s["completion"] for s in read(result.output_dir / "eval_samples.jsonl")}
    for number, question in enumerate(questions[:6]):
        print(f"\n{question}")
        print(f"  before: {answers[first['step'], number]!r}")
        print(f"  after:  {answers[last['step'], number]!r}")
    print(f"\nHeld-out reward: {first['reward']:.2f} before, {last['reward']:.2f} after {last['step']} steps.")


if __name__ == "__main__":
    make_data.write(DATA)
    show(treadle.train(Path(__file__).with_name("config.yaml"), [f"output_dir={unused_folder()}", *sys.argv[1:]]))
