"""Whether two tidy answers say the same: their units agree, and so do their values."""

import re
from math import gcd
from typing import Any

from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig

from treadle.rewards.maths.spelling import plain
from treadle.rewards.maths.units import power_of_ten, split_units
from treadle.rewards.maths.values import Comparison

_TIME = re.compile(r"(?<![\d.])([01]?\d|2[0-4]):([0-5]\d)(?![\d.])")
# The parser would drop a base, add up `2 3`, divide `1:2:3` and do the arithmetic of a date.
_NO_VALUE = re.compile(r"\d_|\d \d|:.*:|^\d{4}-\d\d-\d\d$|^\d+/\d+/\d+$")
_NORMALIZATION = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_FOR_THE_PARSER = [
    (r"(?<![\w.])(\d+\.?\d*)[eE]\+?(-?)0*(\d+)", r"(\1\\cdot 10^{\2\3})"),
    (r"(?<![\w.])(\d*)\.(\d*)\\(?:overline|bar) ?\{?(\d+)\}?", lambda found: _repeating(*found.groups())),
    (r"(?<![\w^{.])(\d+|\)) ?(?=\(|\\binom)", r"\1\\cdot "),  # It takes `2(3)` for the mixed number 5.
    (r"(\(-?\d+\)) ?(?=[(\d])", r"\1\\cdot "),
    (r"(^|,) ?([a-zA-Z]{4,}) ?(?=$|,)", r"\1\\text{\2}"),  # As a product, a word would equal its anagrams.
]


def matches(gold: str, given: str) -> bool:
    gold, gold_units = split_units(gold, variables=re.findall(r"\d([a-z])(?![a-z./])", gold))
    given, given_units = split_units(given, variables=re.findall("[a-z]", re.sub(r"^.*=|\\[a-z]+", "", gold)))
    if gold_units and given_units and gold_units != given_units:
        return False
    if any(unit.startswith("base") for unit in gold_units | given_units):
        return gold == given
    if shift := power_of_ten(given_units) - power_of_ten(gold_units):
        if _same_value(gold, rf"({given.rpartition('=')[2]})\cdot 10^{{{shift}}}"):
            return True
        if "percent" in given_units and re.match(r"-?0?\.", gold):  # Such a gold answer is a share: 0.5 is not 0.5%.
            return False
    return _same_value(gold, given)


def _same_value(gold: str, given: str) -> bool:
    if gold and _as_text(gold) == _as_text(given):
        return True
    if _TIME.search(gold):
        time = _TIME.fullmatch(gold)
        may_be_ratio = time and gcd(int(time[1]), int(time[2])) == 1 and not time[2].startswith("0")
        if not may_be_ratio or ":" in given:
            return False
    if {gold[:1], given[:1]} == {"(", "\\"} and "\\{" in (gold[:2], given[:2]):  # Parsed, a set is like a bare list.
        return False
    keeps_case = any(letter.swapcase() in _letters(gold) for letter in _letters(gold))
    try:
        return Comparison(f"{gold} {given}").equal(_parsed(gold, keeps_case), _parsed(given, keeps_case))
    except Exception:  # The parser raises this very class, and sympy a dozen others, at what is not mathematics.
        return False


def _as_text(text: str) -> str:
    """`04:00` is `4`."""
    return re.sub(r"^0(?=\d:)|(?<=\d):00$", "", plain(text))


def _letters(text: str) -> set[str]:
    return set(re.findall("[a-zA-Z]", re.sub(r"\\text\{[^{}]*\}|\\[a-zA-Z]+|[a-zA-Z]{4,}", "", text)))


def _parsed(text: str, keeps_case: bool) -> Any:
    text = normalize_latex(text, _NORMALIZATION)
    for pattern, replacement in _FOR_THE_PARSER:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    if _NO_VALUE.search(text):
        raise ValueError(f"{text} is only compared as text.")
    conversion = ConversionConfig(lowercase_symbols=not keeps_case)
    try:
        return latex2sympy(text, is_real=True, normalization_config=None, conversion_config=conversion)
    except Exception:
        if text.count("=") < 2 or "," in text:
            raise
        return _parsed(text.rpartition("=")[2], keeps_case)  # Working that cannot be read may still end in a result.


def _repeating(whole: str, fixed: str, repeated: str) -> str:
    numerator = int(whole + fixed + repeated) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(repeated)}{'0' * len(fixed)}}}"
