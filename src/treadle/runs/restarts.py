"""Counts and records the restarts of workers, and says when there have been too many."""

import logging

from treadle.errors import RunError, WorkerLost

log = logging.getLogger(__name__)


class Restarts:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._count = 0

    def allow(self, lost: WorkerLost, remedy: str) -> None:
        if self._count == self._limit:
            raise RunError(f"{lost}\nAll {self._limit} of recovery.restarts are used up, so the run stops.") from None
        self._count += 1
        log.warning(f"{lost}\nRestart {self._count} of {self._limit}: {remedy}", extra={"event": "restart"})
