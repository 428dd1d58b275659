"""Installs this bundle, then runs `treadle doctor`, the `gpu` tests and the GPU benchmark, with no network.

It goes on past failures, ends on time, and writes one results file as it goes. The machine's own packages stay as
they are. With no GPU it rehearses: Triton's kernels are interpreted, and the benchmark has toy sizes.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
PARTS = ("doctor", "tests", "benchmark")
CHECKING = 0.3  # The share of the time that the doctor and the tests may take, if the benchmark is to follow.
MARKS = "gpu and not engines"  # SGLang and vLLM are not in the bundle.
ON_A_GPU = re.compile(r"mark\.gpu|kernel_device")  # Other files may import what the bundle lacks.
TAIL = 40_000  # Characters of each part's output.
REHEARSAL = {"TREADLE_KERNELS": "triton", "TRITON_INTERPRET": "1"}


class Part:
    def __init__(self, name, arguments, environment):
        self.name, self.start, self.outcome = name, time.monotonic(), None
        self.log = Path(environment["PYTHONPATH"]).with_name(f"{name}.log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *arguments], cwd=HERE, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def running(self, deadline):
        if self.outcome is None and ((status := self.process.poll()) is not None or time.monotonic() > deadline):
            verdict = "out of time" if status is None else f"failed with status {status}" if status else "passed"
            self.outcome = f"{verdict}, after {time.monotonic() - self.start:.0f} s"
            self.stop()
            print(self.report(), flush=True)
        return self.outcome is None

    def stop(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.send_signal(signal.SIGINT)  # pytest then prints the failures so far.
            self.process.wait(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def report(self):
        return f"## {self.name}: {self.outcome or 'not finished'}\n\n{self.log.read_text(errors='replace')[-TAIL:]}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", type=Path, default=Path("results.md"), help="the results file")
    parser.add_argument("--seconds", type=int, default=570, help="for all of it")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--benchmarks", nargs="+", default=[], metavar="PART", help="only these of the benchmark")
    options, start, parts = parser.parse_args(), time.monotonic(), []
    options.to.parent.mkdir(parents=True, exist_ok=True)

    def run(share, **commands):
        """Side by side, until that share of the time has gone."""
        parts.extend(Part(name, arguments, environment) for name, arguments in commands.items())
        running = True
        while running:
            time.sleep(0.5)
            running = sum(part.running(start + share * options.seconds) for part in parts)
            options.to.write_text("\n".join(part.report() for part in parts), encoding="utf-8")

    with tempfile.TemporaryDirectory(prefix="treadle-") as folder, contextlib.ExitStack() as stack:
        stack.callback(lambda: [part.stop() for part in parts if part.outcome is None])
        environment = os.environ | {"PYTHONPATH": f"{folder}/site", "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Dozens of processes import the same libraries.
        pip = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
        run(1, install=[*pip, "--target", f"{folder}/site", *HERE.glob("wheels/*.whl")])
        probe = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
        rehearsal = subprocess.run(probe, timeout=options.seconds).returncode != 0
        files = sorted(path for path in HERE.glob("tests/**/test_*.py") if ON_A_GPU.search(path.read_text()))
        workers = str(max(1, min(8, os.cpu_count() // 2)))
        checks = {
            "doctor": ["-m", "treadle", "doctor"],
            "tests": ["-m", "pytest", "-q", "-m", MARKS, "-n", workers, "--tb=short", "-p", "no:cacheprovider", *files],
        }
        environment |= {"OMP_NUM_THREADS": "2"} | (REHEARSAL if rehearsal else {})
        share = CHECKING if "benchmark" in options.only and not rehearsal else 1
        run(share, **{name: arguments for name, arguments in checks.items() if name in options.only})
        del environment["OMP_NUM_THREADS"]
        if "benchmark" in options.only:
            run(1, benchmark=["benchmarks/gpu.py", *options.benchmarks, *["--tiny"] * rehearsal])
    print(*(f"{part.name}: {part.outcome}" for part in parts), f"The results are in {options.to}", sep="\n")
    if rehearsal:
        print("There is no GPU, so this was only a rehearsal.")
    return not all(part.outcome.startswith("passed") for part in parts)


if __name__ == "__main__":
    sys.exit(main())
