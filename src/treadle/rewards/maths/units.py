"""What follows a number: a unit, a percent sign, a base. An answer may leave it out, but may not give another."""

import re
from collections.abc import Collection

from treadle.compat.regex import possessive
from treadle.rewards.maths.spelling import SCALES

# Each has its usual name first. A plural's `s` is implied.
_SYNONYMS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, in inch inches, "
    "ft foot feet, yd yard, mi mile, mg milligram, g gram gm, kg kilogram, lb pound, oz ounce, ml milliliter "
    "millilitre, l liter litre, gal gallon, s sec second, min minute, h hr hour, day, week, month, yr year, "
    "dollar usd, cent, euro, deg degree circ, rad radian, celsius, fahrenheit, am, pm, north, south, east, west, "
    "percent pct, thousand, million, billion, trillion, unit, 2 square squared sq, 3 cubic cubed cu"
)
UNITS = {word: {unit.split()[0]} for unit in _SYNONYMS.split(", ") for word in unit.split()}
UNITS |= {"mph": {"mi", "h"}, "kph": {"km", "h"}, "kmph": {"km", "h"}, "cc": {"cm", "3"}}
UNITS |= {word: set() for word in ("st", "nd", "rd", "th", "per", "of", "a")}

_WORD = r"\\text\{[^{}\d]*\}|\^\\circ|\\%|\^\{[23]\}|\^\{-\d\}|\^\{\\text\{[a-z]+\}\}|[a-zA-Z./ ]"
_SUFFIX = re.compile(rf"(?:(?<=[\d}}])|(?<=\\pi)){possessive(_WORD, '+')}(?=$|[,)])")
_BASE = re.compile(r"\(?(-?[\dA-F.]*\d[\dA-F.]*)\)?_\{?\(?(?:\\text\{)?(\w+)[)}]*")


def split_units(text: str, variables: Collection[str]) -> tuple[str, set[str]]:
    """Tidy text without its units, and the usual names of those that are known. `variables` are no units."""
    if based := _BASE.fullmatch(text):
        return based[1], {f"base {based[2]}"}
    units: set[str] = set()

    def without(suffix: re.Match[str]) -> str:
        if not _is_unit(suffix[0], text[: suffix.start()], variables):
            return suffix[0]
        for word in _words(suffix[0]):
            units.update(_names(word) or ({word} if len(word) < 3 and word not in UNITS else ()))
        return ""

    return _SUFFIX.sub(without, text), units


def power_of_ten(units: Collection[str]) -> int:
    return sum(SCALES.get(unit, 0) for unit in units)


def _is_unit(suffix: str, before: str, variables: Collection[str]) -> bool:
    words = _words(suffix)
    if not words or "or" in words or re.match(r" ?\^\{-?\d", suffix) or words in (["i"], ["e"]):
        return False
    if "percent" in words:
        return re.search(r"\d ?[-+*]|\\(?:times|cdot)", before) is None  # In a sum, it belongs to one term.
    if re.match(r" ?(?:\\text|\^)", suffix):
        return True
    # Bare letters are a product, unless they are words after a number.
    has_variables = re.search("[a-zA-Z]", re.sub(r"^.*=|\\[a-zA-Z]+|\de[-+]?\d|[a-zA-Z ]+,", "", before))
    is_word = words[0] in UNITS or _names(words[0]) or (suffix.startswith(" ") and len(words[0]) > 3)
    return bool(is_word) and words[0] != "a" and not has_variables and not set(words[0]) <= set(variables)


def _words(suffix: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d", suffix.replace("\\text", " ").replace("%", "percent").replace(".", "").lower())


def _names(word: str) -> set[str]:
    return UNITS.get(word) or UNITS.get(word.removesuffix("s") if len(word) > 2 else word, set())
