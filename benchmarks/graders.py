"""The benchmarks' rewards. Like a user's, their file imports little, since each reward worker loads it."""

import zlib

from treadle.rewards.text import f1


def noise(completion):
    """It differs within every group, so that neither side can skip any work."""
    return zlib.crc32(completion.encode()) / 2**32


def score(completion, answer):
    return f1(completion, answer)
