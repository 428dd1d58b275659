"""The time that the sandbox adds to a program: against the same Python, started bare and as quickly as it can be."""

import os
import statistics
import subprocess
import sys
import time

from treadle.system.bubblewrap import PYTHON
from treadle.system.sandbox import Sandbox

PROGRAM = "print(sum(range(1000)))"
RUNS, TARGET_MS = 200, 100


def milliseconds(run):
    start = time.perf_counter()
    assert run() == "499500\n"
    return 1000 * (time.perf_counter() - start)


def main():
    sandbox = Sandbox()
    sandbox.check()
    ways = {
        "bare": lambda: subprocess.run([PYTHON, "-S", "-c", PROGRAM], capture_output=True, text=True).stdout,
        "sandbox": lambda: sandbox.run(PROGRAM).stdout,
    }
    rounds = [[milliseconds(run) for run in ways.values()] for _ in range(RUNS)]
    for name, times in zip(ways, zip(*rounds, strict=True), strict=True):
        print(f"{name}: median {statistics.median(times):.1f} ms, p95 {statistics.quantiles(times, n=20)[-1]:.1f} ms")
    added = statistics.median(confined - bare for bare, confined in rounds)
    print(f"The sandbox adds {added:.1f} ms a program, as {'an ordinary user' if os.getuid() else 'root'}.")
    sys.exit(added >= TARGET_MS)


if __name__ == "__main__":
    main()
