"""Writes the quickstart's questions: `python make_data.py FOLDER`. Held-out ones are about people never trained on."""

import json
import random
import sys
from pathlib import Path

TRAIN_NAMES = ["Omar", "Lena", "Ravi", "Mia", "Hugo", "Sara", "Ivan", "Nora", "Ben", "Zoe", "Luis", "Emma"]
TEST_NAMES = ["Anna", "Paul", "Rosa", "Sam", "Julia", "Max"]
CITIES = ["Rome", "Paris", "Oslo", "Cairo", "Lima", "Tokyo", "Berlin", "Madrid", "Dublin", "Vienna", "Boston", "Delhi"]
GOODS = ["hats", "books", "shoes", "lamps", "bikes", "apples", "clocks", "maps", "chairs", "flowers", "toys", "boats"]

# Without one worked example, a model this small does not stumble on the short answer often enough to learn it.
EXAMPLE = [
    {"role": "user", "content": "Tom owns a dog. What does Tom own?"},
    {"role": "assistant", "content": "dog"},
]


def make_row(rng: random.Random, names: list[str]) -> dict:
    name, age, city, goods = rng.choice(names), rng.randint(20, 79), rng.choice(CITIES), rng.choice(GOODS)
    question, answer = rng.choice(
        [(f"Where does {name} live?", city), (f"What does {name} sell?", goods), (f"How old is {name}?", str(age))]
    )
    content = f"{name} is {age}, lives in {city} and sells {goods}. {question}"
    return {"messages": [*EXAMPLE, {"role": "user", "content": content}], "answer": answer}


def write(folder: Path) -> None:
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for file, names, count in [("train.jsonl", TRAIN_NAMES, 400), ("test.jsonl", TEST_NAMES, 100)]:
        (folder / file).write_text("".join(json.dumps(make_row(rng, names)) + "\n" for _ in range(count)))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
