"""The ways to write an answer down. A form is a text in which `SLOT` stands for the answer."""

import ast
import contextlib
import io
import itertools
import json
import re
import tokenize
import warnings
from collections.abc import Iterator

from treadle.chat.messages import text_of
from treadle.compat.regex import matching_texts
from treadle.config.rollout import RewardConfig
from treadle.records import Prompt
from treadle.system.user_code import UserCode

SLOT = "{answer}"
THOUGHT = "<think>\nLet me work it out.\n</think>\n"
MAX_OWN = 150  # Forms from a reward's code.

_BOX, _TAGS = f"\\boxed{{{SLOT}}}", f"<answer>{SLOT}</answer>"
_BARE = [SLOT, _BOX, _TAGS, f"#### {SLOT}", f"Answer: {SLOT}", f"The answer is {SLOT}.", f"```python\n{SLOT}\n```"]
COMMON = [*_BARE, *(THOUGHT + form for form in _BARE), f"{THOUGHT}<answer>{_BOX}</answer>"]

# What a prompt says when it asks for each, from the inside out. A heading or a tag around the data asks for nothing.
_REQUESTS = {
    r"\\boxed\b": _BOX,
    r"""(?<!#)####(?!#) *(?:["'`.<\[{]|$)""": f"#### {SLOT}",
    r"""["'`]((?:Final )?Answer:) *["'`<\[{$.X]""": f"\\1 {SLOT}",
    r"<(answer|final_answer|solution)>": f"<\\1>{SLOT}</\\1>",
}


def filled(form: str, answer: str) -> str:
    return form.replace(SLOT, answer)


def asked_by(prompt: Prompt) -> str | None:
    """The form that its instructions name, if they name any."""
    text = "\n".join(text_of(it["content"]) for it in prompt.messages if it["role"] != "assistant")
    form = SLOT
    for pattern, outer in _REQUESTS.items():
        if found := re.search(pattern, text, re.IGNORECASE | re.MULTILINE):
            form = filled(outer.replace("\\1", found[found.re.groups]), form)
    return None if form == SLOT else form


def combined(first: str, second: str) -> list[str]:
    """The ways in which one reply can have both forms."""
    pairs = (first, second), (second, first)
    return [first, second, *(it for one, other in pairs for it in (filled(one, other), f"{one}\n{other}"))]


def named_by(reward: RewardConfig) -> list[str]:
    """Guesses, from the strings in its `args` and its code: patterns, markers, pairs of tags, and keys of JSON."""
    sources = UserCode(reward.name).source.values()
    given = [it for it in reward.args.values() if isinstance(it, str) and not reward.learned]
    strings = [it for it in (*given, *(it for source in sources for it in _strings(source))) if 0 < len(it) <= 300]
    matched = [text for it in strings if re.search(r"[\\(\[*+$^]", it) for text in matching_texts(it, SLOT)]
    markers = [it for it in (*strings, *matched) if SLOT not in it and len(it) <= 40]
    forms = [it for it in matched if SLOT in it]
    forms += [f"{before}{SLOT}{after}" for before, after in itertools.pairwise(strings) if not after.isidentifier()]
    for marker in markers:
        forms += [f"{marker} {SLOT}", f"{SLOT} {marker}"]
        forms += [json.dumps({marker: SLOT})] if marker.isidentifier() else []
    return list(dict.fromkeys([*forms, *matched]))[:MAX_OWN]


def _strings(source: str) -> Iterator[str]:
    """By its tokens, since the source of a lambda need not parse."""
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if tokenize.tok_name[token.type] == "FSTRING_MIDDLE":
                yield token.string
            elif token.type == tokenize.STRING and not token.string.endswith('"""'):
                value = None
                with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
                    value = ast.literal_eval(token.string)
                yield from [value] if isinstance(value, str) else []
