"""One spelling for the many in which people and models write the same thing. Nothing that has a meaning is dropped."""

import re
import unicodedata

from treadle.compat.regex import possessive

NAMES = "pi|sqrt|sin|cos|tan|cot|log|ln|exp"  # Commands that are often written with no backslash.
SCALES = {"percent": -2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}  # Powers of ten.

_SIGNS = {
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{MULTIPLICATION SIGN}": r"\times ",
    "\N{MIDDLE DOT}": r"\cdot ",
    "\N{UNION}": r"\cup ",
    "÷": r"\div ",
    "±": r"\pm ",
    "≤": r"\le ",
    "≥": r"\ge ",
    "≠": r"\ne ",
    "≈": r"\approx ",
    "∞": r"\infty ",
    "π": r"\pi ",
    "°": r"^\circ ",
}
_SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁹⁻]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_REWRITES = [
    (r"(?<=\$)([\d.]++)[kK]$", r"\1 thousand"),
    # What only changes the look.
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\[,; ]|~)(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(\\\\)|\\?[$€£¥₹]|\\[][()!]|\\(?:left|right|displaystyle)(?![a-z])", r"\1"),
    (r"(\\\\)|\\[,;: ]|\\q?quad|~", r"\1 "),
    (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{", r"\\text{"),
    (r"\\text\{\s*\}", " "),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\s+", " "),
    (r"^[ *]+|(?<![ *.])[ *.]+$", ""),
    (r"^(?:=|\\approx) ?", ""),
    (r"\\text\{( ?-?\d[^{}]*)\}", r"\1"),
    # Plain text for LaTeX.
    (r"\*\*", "^"),
    (r"\^ ?(-?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"\^ ?\{\\circ ?\}|\\degree", r"^\\circ "),
    (r"√ ?(\d+(?:\.\d+)?|[a-z])|√\(([^()]*)\)", r"\\sqrt{\1\2}"),
    (r"\\?sqrt ?\((" + possessive(r"[^()]|\([^()]*\)") + r")\)", r"\\sqrt{\1}"),
    (rf"(?<![a-zA-Z\\])({NAMES})(?![a-zA-Z])", r"\\\1"),
    (r"\\?%", r"\\%"),
    (r"(?<![\d.^_])(\d++) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
]
_THOUSANDS = r"(?<![\d.^_a-z])(?<!\d{0})[1-9]\d{{0,2}}" + possessive(r"{0}\d{{3}}", "+") + r"(?!{0}?\d)"


def tidy(text: str) -> str:
    text = _SUPERSCRIPT.sub(lambda found: f"^{{{found[0]}}}", text)
    text = _VULGAR_FRACTION.sub(r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).replace("\N{FRACTION SLASH}", "/").translate(str.maketrans(_SIGNS))
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    in_brackets = re.match(r"(?:[^=]*(?:=|\\in) ?)?(?:[(\[]|\\\{)", text)  # There, `1,250` is two numbers.
    for separator in " " if in_brackets else " ,":
        text = re.sub(_THOUSANDS.format(separator), lambda found: re.sub(r"\D", "", found[0]), text)
    return text.strip()


def plain(text: str) -> str:
    """Tidy text with no spaces or fonts. Words, and the letter of a choice, also lose their case and brackets."""
    text = re.sub(r"\\text\{([^{}]*)\}", r"\1", text).strip(" .")
    if re.fullmatch(r"\(?(?:[^\W\d_]|[ '])+\)?", text):
        text = text.strip("()").casefold()
    return re.sub(r"(?<!\d) | (?!\d)", "", text)
