"""Calls a user's function from a worker's event loop, and reads what it returns as scores or as messages."""

import asyncio
import contextvars
import inspect
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from numbers import Real
from typing import Any

from treadle.errors import summary
from treadle.images import as_data_url
from treadle.records import Message


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A plain function gets a thread of its own, so that it holds up no other episode."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    future: Future[Any] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(summary(error)))

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result


def scores_of(result: Any, rule: str) -> dict[str, float | None]:
    """`agent` is the reward. A dict's other numbers are only reported."""
    parts = dict(result) if isinstance(result, Mapping) else {"reward": result}
    key = "reward" if "reward" in parts else "score"
    reward = parts.pop(key, "missing")
    if reward is not None and (not hasattr(reward, "__float__") or math.isinf(reward)):
        raise TypeError(f"{rule} a finite number, None or a dict with `reward`, not {result!r:.100}.")
    return {**numbers_in(parts), "agent": None if reward is None or math.isnan(reward) else float(reward)}


def numbers_in(values: Mapping[Any, Any]) -> dict[str, float]:
    return {str(name): float(it) for name, it in values.items() if isinstance(it, Real) and math.isfinite(it)}


def as_messages(observation: Any) -> list[Message]:
    if are_messages(observation):
        return [it | {"content": parts} if (parts := as_parts(it.get("content"))) else it for it in observation]
    return [{"role": "user", "content": as_parts(observation) or str(observation)}]


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(it, dict) and "role" in it for it in value)


def as_parts(observation: Any) -> list[dict[str, Any]] | None:
    """A message's content, if it is an image, or a list of images and text. An image is Pillow's, or a file's bytes."""
    parts = [_as_part(it) for it in (observation if isinstance(observation, list | tuple) else [observation])]
    return parts if any(part.get("type") == "image_url" for part in parts) else None


def _as_part(value: Any) -> dict[str, Any]:
    if url := as_data_url(value.get("image") if isinstance(value, dict) else value):
        return {"type": "image_url", "image_url": {"url": url}}
    is_part = isinstance(value, dict) and value.get("type") in ("text", "image_url")
    return value if is_part else {"type": "text", "text": str(value)}
