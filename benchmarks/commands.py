"""How long the quick commands take, against a Python that does nothing. Each figure is the median of several runs."""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = 9


def measure(arguments):
    """The seconds of CPU, which other work on the machine changes little, and those on the clock."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rows = (json.dumps({"question": f"What is {n} + 1?", "answer": n + 1}) + "\n" for n in range(100))
        (file := Path(folder, "rows.jsonl")).write_text("".join(rows))
        commands = {
            "python -c pass": ["-c", "pass"],
            "treadle --help": ["-m", "treadle", "--help"],
            "treadle data, 100 rows": ["-m", "treadle", "data", file],
        }
        print(f"{'seconds':<24}{'CPU':>8}{'clock':>8}")
        for label, arguments in commands.items():
            cpu, clock = map(statistics.median, zip(*(measure(arguments) for _ in range(RUNS)), strict=True))
            print(f"{label:<24}{cpu:>8.2f}{clock:>8.2f}", flush=True)
