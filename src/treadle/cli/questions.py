"""The starter project's questions. Held-out ones are about people never trained on."""

import json
import random

TRAIN_NAMES = ["Omar", "Lena", "Ravi", "Mia", "Hugo", "Sara", "Ivan", "Nora", "Ben", "Zoe", "Luis", "Emma"]
TEST_NAMES = ["Anna", "Paul", "Rosa", "Sam", "Julia", "Max"]
CITIES = ["Rome", "Paris", "Oslo", "Cairo", "Lima", "Tokyo", "Berlin", "Madrid", "Dublin", "Vienna", "Boston", "Delhi"]
GOODS = ["hats", "books", "shoes", "lamps", "bikes", "apples", "clocks", "maps", "chairs", "flowers", "toys", "boats"]

# Without one worked example, a model this small does not stumble on the short answer often enough to learn it.
EXAMPLE = [
    {"role": "user", "content": "Tom owns a dog. What does Tom own?"},
    {"role": "assistant", "content": "dog"},
]


def make_row(rng: random.Random, names: list[str]) -> dict[str, object]:
    name, age, city, goods = rng.choice(names), rng.randint(20, 79), rng.choice(CITIES), rng.choice(GOODS)
    question, answer = rng.choice(
        [(f"Where does {name} live?", city), (f"What does {name} sell?", goods), (f"How old is {name}?", str(age))]
    )
    content = f"{name} is {age}, lives in {city} and sells {goods}. {question}"
    return {"messages": [*EXAMPLE, {"role": "user", "content": content}], "answer": answer}


def data_files() -> dict[str, str]:
    rng, files = random.Random(0), {"train.jsonl": (TRAIN_NAMES, 400), "test.jsonl": (TEST_NAMES, 100)}
    return {
        file: "".join(json.dumps(make_row(rng, names)) + "\n" for _ in range(count))
        for file, (names, count) in files.items()
    }
