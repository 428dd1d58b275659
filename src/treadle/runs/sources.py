"""sources.jsonl: the user's code as the run had it, with a line for each version, and what has been edited since."""

import logging
import sys
from collections.abc import Mapping
from typing import Any

from treadle.runs.logs import Logs
from treadle.system.user_code import UserCode

log = logging.getLogger(__name__)

_PYTHON = sys.implementation.cache_tag


class SourceLog:
    def __init__(self, logs: Logs, code: Mapping[str, Any]) -> None:
        """`code` has what each key of the config names, such as `rewards.0`."""
        self._logs = logs
        found = {key: UserCode(it) for key, it in code.items()}
        self._now = {key: {"source": it.source, "digests": it.digests} for key, it in found.items() if it.digests}

    def begin(self, step: int) -> None:
        """Go on from the end of a step. An edit is no reason to refuse: it is how a reward that crashes is mended."""
        for edit in self.edits():
            outcome = f"Steps up to {step} used the old code, and the rest use the new." if step else ""
            log.warning(f"{edit} {outcome}".strip(), extra={"event": "changed_code"})
        stored = self._stored()
        if self._now and (stored.get("python"), stored.get("code")) != (_PYTHON, self._now):
            self._logs.append("sources", [{"step": step, "python": _PYTHON, "code": self._now}])

    def edits(self) -> list[str]:
        """A sentence for each key whose code is not what was stored. Version 0.1 stored none."""
        stored, edits = self._stored(), []
        compared = "digests" if stored.get("python") == _PYTHON else "source"  # Each Python has its own bytecode.
        for key in sorted(stored.get("code", {}).keys() & self._now.keys()):
            old, new = stored["code"][key][compared], self._now[key][compared]
            if parts := [name for name in old | new if old.get(name) != new.get(name)]:
                edits.append(f"The code of {key} has changed, in {', '.join(parts)}.")
        return edits

    def _stored(self) -> dict[str, Any]:
        return (self._logs.read("sources") or [{}])[-1]
