"""The built-in rewards that compare text. They are ordinary reward functions, called like a user's."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from treadle.chat.answers import ANSWER_TAGS, untagged
from treadle.chat.replies import opens_reasoning
from treadle.records import Message, prefill_of

# A number keeps its sign and its inner marks, so that -5 is not 5 and 1.5 is not 15. Other punctuation parts words.
_WORD = re.compile(r"(?:(?<!\w)-)?\.?\d+(?:[.,/:]\d+)*\w*|[^\s\x21-\x2f\x3a-\x40\x5b-\x60\x7b-\x7e]+[+#]*")


def golds(answer: Any) -> list[str]:
    """The accepted answers: one, or any of a list."""
    return [untagged(str(gold)) for gold in (answer if isinstance(answer, list) else [answer]) if gold is not None]


def _words(text: str) -> list[str]:
    """Lower-cased, without punctuation and articles, unless nothing else would be left."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = "".join(" " if not char.isascii() and unicodedata.category(char)[0] == "P" else char for char in text)
    words = _WORD.findall(text) or text.split()
    return [word for word in words if word not in ("a", "an", "the")] or words


def exact(reply: str, answer: Any) -> float | None:
    """1 if the reply has the same words as the answer."""
    words = _words(untagged(reply))
    return max((float(words == _words(gold)) for gold in golds(answer)), default=None)


def f1(reply: str, answer: Any) -> float | None:
    """The harmonic mean of precision and recall over words."""
    said = Counter(_words(untagged(reply)))
    wanted = [Counter(_words(gold)) for gold in golds(answer)]
    return max((2 * (said & gold).total() / max(said.total() + gold.total(), 1) for gold in wanted), default=None)


def format(
    prompt: str, completion: str, reply: str, answer_tags: bool = False, messages: Sequence[Message] = ()
) -> float:
    """1 for one block of thinking and then a reply, which with `answer_tags` must be one `<answer>` element."""
    prefill = prefill_of(messages)
    text = (prefill + completion).lstrip()
    if opens_reasoning(prompt.rstrip().removesuffix(prefill.strip())):
        text = f"<think>{text}"
    thinks_once = text.startswith("<think>") and text.count("<think>") == text.count("</think>") == 1
    tagged = ANSWER_TAGS.fullmatch(reply) and reply.count("</answer>") == 1
    return float(bool(thinks_once and reply and (tagged or not answer_tags)))


def regex(reply: str, pattern: str) -> float:
    """1 if the pattern is found in the reply."""
    return float(re.search(pattern, reply) is not None)


def repetition(completion: str, n: int = 3) -> float:
    """From 0 down to -1: minus the share of its word n-grams that have come before."""
    words = completion.lower().split()
    runs = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
    return len(set(runs)) / len(runs) - 1 if runs else 0.0
