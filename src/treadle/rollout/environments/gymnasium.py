"""A text game with Gymnasium's interface: one of its own, or any class whose `reset` and `step` return as its do."""

import functools
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium

from treadle.errors import InputError, summary
from treadle.rollout.user_calls import numbers_in
from treadle.system.imports import find

_COLOURED = re.compile(r"(?:\x1b\[[\d;]+m)+([^\x1b]*)(?:\x1b\[0m)+")


class GymnasiumGame:
    def __init__(
        self, id: str, options: Mapping[str, Any] = {}, actions: Sequence[str] = (), invalid_reward: float = 0
    ) -> None:
        if not isinstance(actions, list | tuple) or not all(isinstance(it, str) and it.strip() for it in actions):
            raise InputError(f"args.actions is {actions!r:.80}, but should be a list of words.")
        self._id, self._options, self._invalid_reward = id, options, float(invalid_reward)
        self._actions = [action.lower() for action in actions]
        self._game: Any = None
        self._info: Mapping[str, Any] = {}
        self._seen = ""
        self._invalid = 0

    def check(self) -> None:
        try:
            self.reset({"seed": 0})
        except gymnasium.error.Error as error:
            raise InputError(f"args.id is {self._id}: {summary(error)}") from None
        finally:
            self.close()

    def reset(self, row: Mapping[str, Any]) -> str:
        """A row's samples must all start alike, so one with no `seed` gets one from its columns."""
        self._game = self._make({**self._options, **(row.get("env_config") or {})})
        space = getattr(self._game, "action_space", None)
        if isinstance(space, gymnasium.spaces.Discrete) and space.n != len(self._actions):
            raise InputError(f"args.actions needs a word for each of the {space.n} actions of {self._id}, in order.")
        if not (space is None or isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.Text)):
            raise InputError(f"{self._id} is no text game: its actions are {space}.")
        seed = zlib.crc32(json.dumps(row, sort_keys=True).encode()) if row.get("seed") is None else int(row["seed"])
        observation, self._info = self._game.reset(seed=seed)
        return self._show(observation)

    def step(self, reply: str) -> tuple[Any, Any, bool]:
        action: str | int = reply
        if self._actions:
            words = "|".join(map(re.escape, sorted(self._actions, key=len, reverse=True)))
            named = re.findall(rf"(?<!\w)(?:{words})(?!\w)", reply.lower())
            if not named:
                self._invalid += 1
                return f"Answer with one of: {', '.join(self._actions)}.\n{self._seen}", self._invalid_reward, False
            action = self._actions.index(named[-1]) + int(getattr(getattr(self._game, "action_space", 0), "start", 0))
        observation, reward, terminated, truncated, self._info = self._game.step(action)
        return self._show(observation), reward, bool(terminated or truncated)

    def metrics(self) -> dict[str, float]:
        return numbers_in(self._info) | ({"invalid_actions": self._invalid} if self._actions else {})

    def close(self) -> None:
        if hasattr(self._game, "close"):
            self._game.close()

    def _make(self, options: dict[str, Any]) -> Any:
        if ":" in self._id and self._id.rpartition(":")[2].isidentifier():  # Not Gymnasium's own `module:Game-v0`.
            return _factory(self._id)(**options)
        game = gymnasium.make(self._id, **options)
        if isinstance(game.observation_space, gymnasium.spaces.Text) or "ansi" not in game.metadata["render_modes"]:
            return game
        game.close()
        return gymnasium.make(self._id, **{"render_mode": "ansi", **options})

    def _show(self, observation: Any) -> str:
        """A drawing for a terminal marks the player by colour, which becomes brackets."""
        if not isinstance(observation, str) and getattr(self._game, "render_mode", None) == "ansi":
            observation = _COLOURED.sub(r"[\1]", self._game.render()).strip("\n")
        self._seen = observation if isinstance(observation, str) else str(observation)
        return self._seen


_factory = functools.cache(find)  # A file is run once, and not for each episode.
