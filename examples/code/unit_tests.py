"""Rewards code by the share of its row's tests that pass.

This runs what the model writes, with all your rights. It is no sandbox: train inside a container with no network.
"""

import re
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path


def passes(reply: str, tests: list[str], seconds: float = 5) -> float:
    blocks = re.findall(r"```(?:python|py)?\n(.*?)(?:```|\Z)", reply, re.DOTALL)
    return sum(_passes(blocks[0] if blocks else reply, test, seconds) for test in tests) / len(tests)


def _passes(code: str, test: str, seconds: float) -> bool:
    done = secrets.token_hex(8)  # Code that exits early, with status 0, must not pass.
    program = f"{code}\n{test}\nopen({done!r}, 'w').close()".encode()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        try:
            subprocess.run([sys.executable, "-I", "-"], input=program, cwd=folder, env={}, timeout=seconds, **quiet)
        except subprocess.TimeoutExpired:
            return False
        return Path(folder, done).exists()
