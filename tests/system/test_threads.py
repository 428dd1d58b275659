import asyncio
import signal
import threading
import time
from contextlib import closing

import pytest

from treadle.system.threads import Background


def test_a_wait_goes_on_checking_after_a_signal_whose_handler_is_slow():
    received = []

    def check():
        if received:
            raise InterruptedError

    before = signal.signal(signal.SIGUSR1, lambda *_: received.append(time.sleep(0.3)))
    try:
        with closing(Background()) as background, pytest.raises(InterruptedError):
            threading.Timer(0.15, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
            background.run(asyncio.sleep(20), check)
    finally:
        signal.signal(signal.SIGUSR1, before)
