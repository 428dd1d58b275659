"""The program that an agent worker runs: load the agent, then play many episodes at once on one event loop.

Messages are pickles, each after its length. A reply is an episode's number, its scores, and what went wrong or None.
"""

import asyncio
import contextlib
import math
import pickle
import socket
import ssl
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from treadle.errors import InputError, summary

Scores = dict[str, float | None]


async def receive(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(8))))


def send(writer: asyncio.StreamWriter, message: Any) -> None:
    writer.write(len(payload := pickle.dumps(message)).to_bytes(8) + payload)


def _scores(result: Any) -> Scores:
    """`agent` is the reward. A dict's other numbers are only reported."""
    parts = dict(result) if isinstance(result, Mapping) else {"reward": result}
    key = "reward" if "reward" in parts else "score"
    reward = parts.pop(key, "missing")
    if reward is not None and (not hasattr(reward, "__float__") or math.isinf(reward)):
        raise TypeError(f"An agent returns a finite number, None or a dict with `reward`, not {result!r:.100}.")
    others = {str(name): float(it) for name, it in parts.items() if isinstance(it, int | float) and math.isfinite(it)}
    return others | {"agent": None if reward is None or math.isnan(reward) else float(reward)}


async def serve(connection: socket.socket) -> None:
    import openai

    from treadle.rollout.agents import doors

    reader, writer = await asyncio.open_unix_connection(sock=connection)
    sys.path[:], recipe = await receive(reader)
    try:
        agent = doors.make_agent(*pickle.loads(recipe))
    except BaseException as error:
        send(writer, str(error) if isinstance(error, InputError) else f"loading it failed with {summary(error)}")
        return await writer.drain()
    send(writer, None)
    context = ssl.create_default_context()  # Making one for each episode would take 20 ms.

    async def play(number: int, row: Any, messages: Any, url: str, key: str) -> None:
        try:
            http = openai.DefaultAsyncHttpxClient(verify=context, trust_env=False)
            async with openai.AsyncOpenAI(
                base_url=url, api_key=key, timeout=None, max_retries=0, http_client=http
            ) as client:
                send(writer, (number, _scores(await agent(row, messages, client)), None))
        except BaseException as error:  # An agent that calls `sys.exit`, or is cancelled, has failed like any other.
            send(
                writer, (number, {}, "".join(traceback.format_exception(error.with_traceback(_theirs(error)))).rstrip())
            )
        finally:
            del playing[number]

    playing: dict[int, asyncio.Task[None]] = {}
    while True:
        number, episode = await receive(reader)
        if episode:
            playing[number] = asyncio.create_task(play(number, *episode))
        elif number in playing:
            asyncio.get_running_loop().call_soon(playing[number].cancel)


def _theirs(error: BaseException) -> Any:
    return error.__traceback__ and error.__traceback__.tb_next


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        asyncio.run(serve(socket.socket(fileno=int(sys.argv[1]))))
