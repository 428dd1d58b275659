"""Writes the chats and pairs of the four stages: `python make_data.py FOLDER`.

A reply has two habits. It hedges or it does not, and it offers more help or it does not. The chats mix all four ways.
"""

import json
import random
import sys
from pathlib import Path

from treadle.cli.questions import TEST_NAMES, TRAIN_NAMES, make_row


def reply(answer: str, hedges: bool, offers: bool) -> str:
    return f"{'Maybe' if hedges else 'Answer'}: {answer}.{' Anything else?' if offers else ''}"


def rows_of(rng: random.Random, names: list[str]) -> dict[str, dict[str, str]]:
    row = make_row(rng, names)
    prompt, answer = {"prompt": row["messages"][-1]["content"]}, row["answer"]
    hedges, offers = rng.random() < 0.5, rng.random() < 0.3
    sure = prompt | {"chosen": reply(answer, False, offers), "rejected": reply(answer, True, offers)}
    helpful = prompt | {"chosen": reply(answer, hedges, True), "rejected": reply(answer, hedges, False)}
    return {
        "chats": prompt | {"response": reply(answer, hedges, offers), "answer": answer},
        "sure": sure,
        "both": rng.choice([sure, helpful]),
    }


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for part, names, count in (("train", TRAIN_NAMES, 200), ("test", TEST_NAMES, 32)):
        rows = [rows_of(rng, names) for _ in range(count)]
        for kind in rows[0]:
            (folder / f"{kind}-{part}.jsonl").write_text("".join(json.dumps(row[kind]) + "\n" for row in rows))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
