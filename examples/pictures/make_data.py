"""Draws coloured shapes: `python make_data.py FOLDER [--shuffle]`.

The prompt does not say that the word to give is the colour. With `--shuffle`, a row's picture is another row's.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "<image>What stands out? Answer in one word."
COLOURS = ("red", "green", "blue", "yellow", "orange", "purple", "pink", "black")
SIZE = 128


def draw(rng: random.Random, colour: str) -> Image.Image:
    picture, radius = Image.new("RGB", (SIZE, SIZE), "white"), rng.randint(30, 50)
    centre = [rng.randint(radius, SIZE - radius) for _ in range(2)]
    ImageDraw.Draw(picture).regular_polygon((*centre, radius), rng.choice([3, 4, 6, 30]), rng.randrange(90), colour)
    return picture


def write(folder: Path, shuffle: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for split, size in (("train", 64), ("test", 32)):
        names = [f"{split}-{number}.png" for number in range(size)]
        colours = COLOURS * (size // len(COLOURS))
        for name, colour in zip(names, colours, strict=True):
            draw(rng, colour).save(folder / name)
        if shuffle:
            rng.shuffle(names)
        rows = [{"question": QUESTION, "images": [name], "answer": it} for name, it in zip(names, colours, strict=True)]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write(Path(sys.argv[1]), "--shuffle" in sys.argv)
