"""The built-in tool `python`, which runs the model's code in the sandbox."""

import os
import threading
from collections.abc import Callable

from treadle.system.sandbox import Sandbox

_STOPPED = {
    "seconds": "It was stopped for taking too long.",
    "memory_mb": "It was stopped for using too much memory.",
    "output_kb": "It was stopped for printing too much.",
}


def python_tool(
    seconds: float = 10, memory_mb: float = Sandbox.memory_mb, processes: int = Sandbox.processes, output_kb: float = 8
) -> Callable[[str], str]:
    """`output_kb` is small, since what a program prints goes into the model's context."""
    sandbox = Sandbox(seconds, memory_mb, processes, output_kb)
    sandbox.check()
    cores = threading.Semaphore(os.cpu_count() or 1)  # With hundreds at once, each would run out of time.

    def python(code: str) -> str:
        """Runs a Python program and returns what it prints. It has no network, and nothing is kept between calls."""
        with cores:
            result = sandbox.run(code)
        parts = [result.stdout.rstrip(), result.stderr.rstrip()]
        if result.exceeded:
            parts.append(_STOPPED[result.exceeded])
        elif result.status and not result.stderr:
            parts.append(f"It exited with status {result.status}.")
        return "\n".join(filter(None, parts)) or "It printed nothing."

    return python
