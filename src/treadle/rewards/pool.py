"""The worker processes of one reward. A call that runs past its time is killed, with all that it started."""

import asyncio
import logging
import pickle
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from typing import Any

from treadle.config.rollout import RewardConfig
from treadle.errors import InputError, summary
from treadle.rewards.styles import RewardCall, RewardOptions, Signature
from treadle.system.imports import pickled
from treadle.system.processes import Child

log = logging.getLogger(__name__)

_SURE_TO_FIT = 4096  # Bytes, in any pipe.
START_SECONDS = 300  # For a worker to import the function's file, which may load a model.
Reply = tuple[Any, str | None]


class _Worker:
    def __init__(self, recipe: bytes) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-u", "-m", "treadle.rewards.worker", str(theirs.fileno())]
            self._child = Child(command, [theirs.fileno()])
        self._recipe = recipe
        self.alive = True
        self.lost = False  # It died or was frozen, which may be no fault of the function.

    def load(self) -> Reply:
        signature, problem = self.ask((sys.path, self._recipe), START_SECONDS)
        if problem:
            self.kill()
        return signature, problem

    def ask(self, message: Any, seconds: float) -> Reply:
        deadline = time.monotonic() + seconds
        try:
            # A long message to a worker that has stopped reading would block us for good.
            if len(payload := pickle.dumps(message)) < _SURE_TO_FIT or not self._child.stopped:
                self._connection.send_bytes(payload)
            while (left := deadline - time.monotonic()) > 0:
                if self._connection.poll(min(left, 1)):
                    return self._connection.recv()
                if self._child.stopped:
                    self.lost = True
                    self.kill()
                    return None, "The worker was frozen by a signal, and was killed."
        except (EOFError, OSError):
            self.lost = True
            return None, f"The worker died, with exit status {self.kill()}."
        self.kill()
        return None, f"It gave no answer within {seconds:g} seconds, and was killed."

    def kill(self) -> int:
        self.alive = False
        return self._child.kill()


class RewardPool:
    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        try:
            self._recipe = pickled((config.name, RewardOptions(config.args, config.key, config.completions)))
        except Exception as error:
            raise InputError(
                f"The reward `{config.reference}` cannot be sent to a worker process ({summary(error)}). "
                "Open files, locks and clients inside the function."
            ) from None
        # A thread for each worker, so that a call's clock starts only when a worker is free for it.
        self._threads = ThreadPoolExecutor(config.workers, "treadle-reward")
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._workers: set[_Worker] = set()
        self._lock = threading.Lock()
        self._closed = False

    def start(self) -> Signature:
        """Load the function in every worker."""
        workers = [self._spawn() for _ in range(self._config.workers)]
        for worker in workers:
            signature, problem = worker.load()
            if problem:
                raise InputError(f"The reward `{self._config.reference}`: {problem}")
            self._idle.put(worker)
        return signature

    async def call(self, call: RewardCall) -> Reply:
        """A score for each sample, or else what went wrong."""
        return await asyncio.wrap_future(self._threads.submit(self._call, call))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            while self._workers:
                self._workers.pop().kill()

    def _call(self, call: RewardCall) -> Reply:
        worker = self._idle.get()
        try:
            first_problem = None
            for _ in range(2):  # A call that loses two workers is itself the cause.
                if not worker.alive:
                    worker = self._spawn(replacing=worker)
                    if problem := worker.load()[1]:
                        return None, problem
                score, problem = worker.ask(call, self._config.timeout)
                if not worker.lost:
                    break
                first_problem = problem
            if first_problem and not worker.lost:
                message = f"The reward `{self._config.reference}`: {first_problem} A new one redid its call."
                log.warning(message, extra={"event": "reward_worker"})
            return score, problem
        finally:
            self._idle.put(worker)

    def _spawn(self, replacing: _Worker | None = None) -> _Worker:
        with self._lock:
            if self._closed:
                raise RuntimeError("The reward's pool is closed.")
            self._workers.discard(replacing)
            self._workers.add(worker := _Worker(self._recipe))
            return worker
