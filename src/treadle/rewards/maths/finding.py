"""Where a reply states its final answer. This only cuts text out, so boxed or not, an answer is read in one way."""

import re

from treadle.chat.answers import last_box
from treadle.rewards.maths.spelling import NAMES, SCALES
from treadle.rewards.maths.units import UNITS

# `####` also starts a Markdown heading, such as "Step 1" or "1. Add them", which is no answer.
_HASHES = r"(?<!#)####(?!#)(?![ *]*[A-Za-z]{3,}[ :]| *\d+\. .{0,200}\n\s*\S)"
_MARKED_LINE = re.compile(rf"({_HASHES}|^A:|\b[Aa]nswer:)\s*(\S.*)", re.MULTILINE)
_ANSWER_IS = re.compile(r"(\b[Aa]nswer\b[^\n.]{0,60}?\bis\b):?\s*(\S.*)")
# Markdown's, but not the power in `2**3` or the base in `101_2`.
_EMPHASIS = re.compile(r"(?<![\w)}*])\*{2,}|(?<!\*)\*{2,}+(?![\w({-])|__+|(?<!\S)_(?=\d)|_(?![\w{(\\])|`")
_CALCULATOR = re.compile(r"<<[^<>\n]*>>")  # As in GSM8K.

_DELIMITERS = [
    r"\$\$[^$]{1,1000}\$\$",
    r"\\\[(?:(?!\\[][])[\s\S]){1,1000}\\\]",
    r"\\\((?:(?!\\[()])[\s\S]){1,1000}\\\)",
    r"(?<![\\\d])\$(?!\s)[^$\n]{1,1000}(?<![\s\\])\$(?!\d)",  # But not two prices.
    r"\\begin\{(?:(?!\\begin)[\s\S]){1,1000}?\\end\{\w+\}",
]
_DELIMITED = re.compile("|".join(_DELIMITERS))
_MATHS = [
    _DELIMITED.pattern,
    r"\\[a-zA-Z]+(?:\s?\{[^{}]*\})?|\\.",  # A command.
    rf"(?<![a-zA-Z] )(?:{NAMES})(?![a-zA-Z])|(?:{NAMES})(?=[(/^*\d]| [-+\d])|(?<=is )pi\b",
    rf"(?:{'|'.join(SCALES)})\b|[ap]\.m\.",
    rf"(?<=\d )(?:{'|'.join(UNITS)})s?(?=\.?(?:\n|$)|\. |\^)",  # A unit that ends the sentence.
    r"(?<=\d)[a-zA-Z]{1,3}(?![a-zA-Z])",  # As in `3xy`.
    r"(?<=[-+=*/^({])[a-z]{2}\b|(?<=[-+=] )[a-z]{2}\b|\b[a-zA-Z]{2}(?= ?[+=^/}])",  # As in `1 + xy`.
    r"(?<=[\d$)}]),? (?:and|or)(?: maybe| perhaps)? (?=[-\d$\\(]|[a-z] ?=)",  # A list, or several guesses.
]
_PROSE = [
    r"[a-zA-Z](?:['\u2019][a-z]+|[-&][a-zA-Z]{2,})|[a-zA-Z]{2,}(?:['\u2019][a-z]+|\d*)|\b[aAI] (?=[\w$])",
    r"[.?](?!\d)|:(?! ?\d)|(?<![\d ]):|=>|->|[&\n]",
    r"[\xc0-\xd6\xd8-\xf6\xf8-\u036f\u0400-\u1fff\u2014\u2018-\u2026\u2190-\u21ff\u2500-\U0010ffff]",  # Other scripts.
]
_MATHS_OR_PROSE = re.compile(f"(?P<maths>{'|'.join(_MATHS)})|{'|'.join(_PROSE)}")
_HAS_VALUE = re.compile(r"[\d\u03c0\u221e\xbc-\xbe]|\\[a-zA-Z(\[]|\$.+\$|\bpi\b|\w ?[=<>+^] ?\w")
_WORKING = re.compile(r"^(?:[^a-zA-Z]| x |\\times|\\cdot|\\div| and )*=|^x [^a-zA-Z]*=")  # As in `6 x 7 = 42`.


def final_answer(reply: str) -> tuple[str, list[str]]:
    """The last box, else the last line marked as the answer, else the reply. And the ways to read its expression."""
    if (boxed := last_box(reply)) is not None:
        return boxed, [boxed]
    reply = _EMPHASIS.sub("", _CALCULATOR.sub("", reply))
    reply = _DELIMITED.sub(lambda found: found[0].replace("\n", " "), reply)
    mark, statement = _last_marked(_MARKED_LINE, reply) or _last_marked(_ANSWER_IS, reply) or ("", reply)
    expressions = _expressions(statement)
    if not expressions:
        return statement, [statement]
    leads = mark.endswith("is") or (mark == "####" and statement.startswith(expressions[0]))
    expression = _WORKING.sub("", expressions[0 if leads else -1]).strip()
    return statement, [expression] if expression == statement.strip(" .\n") else _in_a_sentence(expression)


def _in_a_sentence(expression: str) -> list[str]:
    """There `- ` is a dash, `3,5` may have a decimal comma, and `8!` may be an exclamation."""
    expression = expression.removeprefix("- ")
    other = re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", expression).rstrip("!")
    return list(dict.fromkeys([expression, other]))


def _last_marked(pattern: re.Pattern[str], reply: str) -> tuple[str, str] | None:
    marked = [found for found in pattern.findall(reply) if _HAS_VALUE.search(found[1]) or len(found[1].split()) == 1]
    return marked[-1] if marked else None


def _expressions(text: str) -> list[str]:
    """What is left between the words."""
    pieces = _MATHS_OR_PROSE.sub(lambda found: found["maths"] or "\n", text).split("\n")
    return [_trimmed(piece) for piece in pieces if _HAS_VALUE.search(piece)]


def _trimmed(piece: str) -> str:
    """Without the punctuation of the sentence around it."""
    piece = piece.lstrip(" \t\r,;:)#*>~\"'").rstrip(" \t\r,;:(*/-\"'")
    if piece.count("(") + piece.count("[") != piece.count(")") + piece.count("]"):
        return piece.lstrip("([").rstrip(")]")
    return piece
