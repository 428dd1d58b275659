"""Runs commands in short turns, so that a shared machine, whose speed drifts by the minute, is alike for all."""

import contextlib
import itertools
import os
import signal
import subprocess
import tempfile
import time

TURN = 0.25  # Seconds: long beside refilling the caches, and short beside a step.


def run_in_turns(commands):
    """Each is its arguments and its environment. Returns what `subprocess.run` would, for each.

    One that has ended keeps its turn, so the clock of each counts `len(commands)` times the time that it ran for.
    """
    with contextlib.ExitStack() as stack:
        started = []
        for arguments, environment in commands:
            out, err = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
            process = subprocess.Popen(arguments, stdout=out, stderr=err, env=environment, process_group=0)
            stack.callback(process.wait)
            stack.callback(send, process, signal.SIGKILL)
            send(process, signal.SIGSTOP)
            started.append((process, out, err))
        for process, _, _ in itertools.cycle(started):
            send(process, signal.SIGCONT)
            time.sleep(TURN)
            send(process, signal.SIGSTOP)
            if all(it.returncode is not None for it, _, _ in started):
                break
        return [subprocess.CompletedProcess(it.args, it.returncode, read(out), read(err)) for it, out, err in started]


def send(process, number):
    if process.poll() is None:
        os.killpg(process.pid, number)


def read(file):
    file.seek(0)
    return file.read()
