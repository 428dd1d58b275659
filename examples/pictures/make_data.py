"""Draws shapes, and asks of each whether it is a wug: `python make_data.py FOLDER [--shuffle]`.

The red ones are, which only the rewards can tell the model. With `--shuffle`, a row's picture is another row's.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SIZE = 128
QUESTION = "<image>Is this a wug? Answer yes or no."


def draw(rng: random.Random, is_wug: bool) -> Image.Image:
    strong, weak = rng.randint(180, 255), rng.randint(0, 60)
    colour = (strong, weak, weak) if is_wug else (weak, weak, strong)
    picture, radius = Image.new("RGB", (SIZE, SIZE), "white"), rng.randint(30, 50)
    centre = [rng.randint(radius, SIZE - radius) for _ in range(2)]
    ImageDraw.Draw(picture).regular_polygon((*centre, radius), rng.choice([3, 4, 30]), rng.randrange(90), colour)
    return picture


def write(folder: Path, shuffle: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for split, count in (("train", 128), ("test", 24)):
        names = [f"{split}-{number}.png" for number in range(count)]
        for number, name in enumerate(names):
            draw(rng, is_wug=number % 2 == 0).save(folder / name)
        if shuffle:
            random.Random(1).shuffle(names)
        rows = [{"question": QUESTION, "images": [it], "answer": ["yes", "no"][n % 2]} for n, it in enumerate(names)]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write(Path(sys.argv[1]), "--shuffle" in sys.argv)
