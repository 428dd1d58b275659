"""The program that a reward worker runs: load one function, then answer calls one at a time.

Each reply is a pair: a value and None, or None and what went wrong.
"""

import contextlib
import pickle
import sys
import traceback
from multiprocessing.connection import Connection

from treadle.errors import InputError, summary
from treadle.rewards import functions, styles
from treadle.rewards.functions import RewardFunction
from treadle.system import imports


def serve(connection: Connection) -> None:
    sys.path[:], recipe = connection.recv()  # The parent's path, for functions that were pickled by name.
    try:
        function = RewardFunction(*pickle.loads(recipe))
    except InputError as error:
        return connection.send((None, str(error)))
    except BaseException as error:
        place = [f" at {frame.filename}:{frame.lineno}" for frame in _user_frames(error)[-1:]]
        return connection.send((None, f"loading it failed{''.join(place)} with {summary(error)}"))
    connection.send((function.signature, None))
    while True:
        call = connection.recv()
        try:
            reply = (function(call), None)
        except BaseException as error:  # A reward that calls `sys.exit` has failed like any other.
            lines = [*traceback.format_list(_user_frames(error)), *traceback.format_exception_only(error)]
            connection.send((None, f"Traceback (most recent call last):\n{''.join(lines)}".rstrip()))
        else:
            connection.send(reply)


def _user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    ours = (__file__, functions.__file__, styles.__file__, imports.__file__)
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if frame.filename not in ours and "importlib" not in frame.filename]


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
