"""Drafts for speculative decoding, with no second model: what followed a sample's last tokens where they came before.

It looks in the sample itself with its prompt, in the others that are running, and in those that have ended since the
cache was last emptied. So a step's drafts depend on that step alone, and a resumed run makes the same ones.

A drafted token is accepted only if it is the one that the sampler draws there, so drafts change no sample.
Tokens are held as the characters of a string, whose search is quick enough to need no index.
"""

from collections import deque
from collections.abc import Sequence

from treadle.engines.sample import Sample
from treadle.images import with_placeholders
from treadle.records import Ids

LONGEST_MATCH = 8  # Tokens. The longer the match, the likelier what follows it, so a draft is as long as its match.
REMEMBERED_SAMPLES, REMEMBERED_TOKENS = 256, 1 << 16  # Of those that have ended, the last.
_END = chr(0x10FFFF)  # Parts two samples. No vocabulary is so large.


def has_room(samples: Sequence[Sample], room: int) -> bool:
    """Whether a pass of `room` tokens can take a draft for each of them."""
    return 0 < 2 * len(samples) <= room


class Drafter:
    def __init__(self) -> None:
        self._running: dict[Sample, str] = {}
        self._ended = ""
        self._unread: deque[list[int]] = deque(maxlen=REMEMBERED_SAMPLES)  # A full pass spends nothing on drafts.

    def drafts(self, samples: Sequence[Sample], room: int) -> list[Ids]:
        """For a pass that has `room` for so many tokens, each sample's last one included."""
        while self._unread:
            self._ended = (self._ended + _END + _as_text(self._unread.popleft()))[-REMEMBERED_TOKENS:]
        texts = [self._text(sample) for sample in samples]
        everything = _END.join([self._ended, *texts, ""])
        drafts = []
        for sample, text in zip(samples, texts, strict=True):
            request = sample.request
            # A grammar's mask and the top log-probabilities are made for one token a pass.
            most = 0 if request.grammar or request.alternatives else room // len(samples) - 1
            draft = _continuation(everything + text + _END, text, min(most, request.max_tokens - len(sample.ids) - 1))
            drafts.append(tuple(map(ord, draft)))
        return drafts

    def release(self, sample: Sample) -> None:
        self._running.pop(sample, None)
        self._unread.append(sample.ids)

    def _text(self, sample: Sample) -> str:
        context = sample.request.context
        known = self._running.get(sample) or _as_text(with_placeholders(context))
        self._running[sample] = known + _as_text(sample.ids[len(known) - len(context) :])
        return self._running[sample]


def _as_text(ids: Sequence[int]) -> str:
    return "".join(map(chr, ids))


def _continuation(corpus: str, text: str, most: int) -> str:
    """What follows the last of the longest matches of the end of `text`."""
    draft, limit = "", len(corpus)
    for length in range(1, min(LONGEST_MATCH, len(text)) + 1) if most > 0 else ():
        at = corpus.rfind(text[-length:], 0, limit)
        while at >= 0 and corpus[at + length] == _END:  # Nothing follows that one.
            at = corpus.rfind(text[-length:], 0, at + length - 1)
        if at < 0:
            break
        limit = at + length  # A longer match is this one too, or an earlier one.
        draft = corpus[limit : limit + min(length, most)].partition(_END)[0]
    return draft
