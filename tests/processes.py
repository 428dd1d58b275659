"""Waiting for what other processes do."""

import contextlib
import time

import psutil


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.05)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants(pid=None):
    return {process.pid for process in psutil.Process(pid).children(recursive=True) if alive(process.pid)}


def running(module):
    """Our own descendants that are `python -m module`, without their supervisors."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[2:5].count(module):
                found.append(process)
    return found
