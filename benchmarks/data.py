"""How long a file of many rows takes to reach its first step, and the memory that it adds to a run of 100 rows."""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.json
import pyarrow.parquet

SENTENCE = "how many more apples than pears did she buy at the market if each crate holds twelve and costs three"


def write(path, rows):
    """In verl's layout, with about 500 bytes a row."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(SENTENCE.split(), k=65)) for _ in range(1000)]
    with path.open("w") as file:
        for n in range(rows):
            prompt = [{"role": "user", "content": f"{n}. {texts[n % 1000]}?"}]
            row = {"prompt": prompt, "reward_model": {"ground_truth": str(n)}, "extra_info": {"index": n}}
            file.write(json.dumps(row) + "\n")


def first_step(model, file):
    import treadle

    with tempfile.TemporaryDirectory() as folder:
        config = {"model": model, "output_dir": folder, "steps": 1, "data": {"train": file}, "rewards": ["f1"]}
        config |= {"batch": {"prompts": 1, "samples": 2}, "sampling": {"max_tokens": 2}, "checkpoint": {"keep": 0}}
        ended = (treadle.train(config).output_dir / "metrics.jsonl").stat().st_mtime
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([ended, peak]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--file", help="train on this one, in this process")
    options = parser.parse_args()
    if options.file:
        return first_step(options.model, options.file)
    with tempfile.TemporaryDirectory() as name:
        small, large, packed = (Path(name, file) for file in ("small.jsonl", "large.jsonl", "large.parquet"))
        write(small, 100)
        write(large, options.rows)
        batches = pyarrow.json.open_json(large)
        with pyarrow.parquet.ParquetWriter(packed, batches.schema) as writer:
            for batch in batches:
                writer.write(batch)
        for file in (small, large, packed):
            start, command = time.time(), [sys.executable, __file__, "--model", options.model, "--file", file]
            ended, peak = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
            print(f"{file.name:<14} {ended - start:5.1f} s to the end of one step, {peak / 2**30:.2f} GiB")
    return None


if __name__ == "__main__":
    main()
