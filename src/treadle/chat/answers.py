"""Where a text marks its final answer: in `<answer>` tags, or in a box."""

import re

ANSWER_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")


def untagged(text: str) -> str:
    """The content of the last `<answer>` tags, or the whole text if it has none."""
    tagged = ANSWER_TAGS.findall(text)
    return tagged[-1].strip() if tagged else text


def last_box(text: str) -> str | None:
    if not (boxes := list(_BOX.finditer(text))):
        bare = re.findall(r"\\boxed +([^\s$]+)\$", text)
        return bare[-1] if bare else None
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : start + brace.start()]
    return ""  # It was cut off.
