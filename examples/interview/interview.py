"""An environment of three turns. Each tells a fact and asks about one told so far. Only the bare answer is right.

Run as a program, it writes the rows: `python interview.py FOLDER`.
"""

import json
import random
import sys
from pathlib import Path

CITIES = ["Rome", "Paris", "Oslo", "Cairo", "Lima", "Tokyo", "Berlin", "Madrid", "Dublin", "Vienna"]
GOODS = ["hats", "books", "shoes", "lamps", "bikes", "apples", "clocks", "maps", "chairs", "toys"]
START = [
    {"role": "system", "content": "Answer in one word."},
    {"role": "user", "content": "Tom owns a dog. What does Tom own?"},
    {"role": "assistant", "content": "dog"},
]


class Interview:
    def reset(self, row):
        self.rng, name = random.Random(row["seed"]), row["name"]
        city, goods, age = self.rng.choice(CITIES), self.rng.choice(GOODS), str(self.rng.randint(20, 79))
        self.untold = [
            (f"{name} lives in {city}.", f"Where does {name} live?", city),
            (f"{name} sells {goods}.", f"What does {name} sell?", goods),
            (f"{name} is {age}.", f"How old is {name}?", age),
        ]
        self.rng.shuffle(self.untold)
        self.told = []
        return [*START, {"role": "user", "content": self.ask()}]

    def step(self, reply):
        right = reply.strip(" .").lower() == self.answer.lower()
        if not self.untold:
            return None, right / 3, True
        return f"{'Right' if right else 'Wrong'}. {self.ask()}", right / 3, False

    def ask(self):
        self.told.append(self.untold.pop())
        _, question, self.answer = self.rng.choice(self.told)
        return f"{self.told[-1][0]} {question}"


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    sets = {
        "train": (["Omar", "Lena", "Ravi", "Mia", "Hugo", "Sara"], range(400)),
        "test": (["Anna", "Paul"], range(400, 450)),
    }
    for file, (names, seeds) in sets.items():
        rows = [{"name": names[seed % len(names)], "seed": seed} for seed in seeds]
        (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
