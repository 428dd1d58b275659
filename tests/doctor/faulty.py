"""Checks that end in every way that one can."""

import logging
import os
import signal
import time

from treadle.doctor.runner import Skipped, within


def skips(folder):
    raise Skipped("it lacks something")


CHECKS = {
    "right": lambda folder: within("the error", 0.1, 1),
    "wrong": lambda folder: within("the error", float("nan"), 1),
    "raises": lambda folder: 1 / 0,
    "dies": lambda folder: (print("last words", flush=True), os.kill(os.getpid(), signal.SIGKILL)),
    "hangs": lambda folder: time.sleep(600),
    "falls back": lambda folder: logging.getLogger("treadle.accelerator.any").warning("No kernel.") or "fine",
    "skips": skips,
}
