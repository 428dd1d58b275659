"""The benchmarks' rewards. Like a user's, their file imports little, since each reward worker loads it."""

import re
import zlib

from treadle.rewards.text import f1

NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?")


def noise(completion):
    """It differs within every group, so that neither side can skip any work."""
    return zlib.crc32(completion.encode()) / 2**32


def score(completion, answer):
    return f1(completion, answer)


def correct(completion, answer):
    """Whether the last number is the answer, as GSM8K is usually graded."""
    numbers = [float(number.replace(",", "")) for number in NUMBER.findall(completion)]
    return float(numbers[-1:] == [float(answer.replace(",", ""))])


def boxed(completion, answer):
    return float(re.search(r"\\boxed\{[^{}]*\d[^{}]*\}", completion) is not None)


def sentence(completion, answer):
    """Whether the reply is one whole sentence, with a number in it."""
    return float(bool(re.fullmatch(r"(?:(?![.!?]\s).)*[.!]", completion.strip()) and NUMBER.search(completion)))
