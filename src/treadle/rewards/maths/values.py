"""Whether two parsed answers are equal. Numbers are compared exactly, however small or large they are."""

import re
from collections.abc import Sequence
from typing import Any

import sympy
from latex2sympy2_extended import is_expr_of_only_symbols
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational

MAX_DIGITS = 100_000  # Of a power or a factorial. A larger one is not worked out, and equals only itself.

_ROUNDED = re.compile(r"\d*\.\d{6,}")


class Comparison:
    def __init__(self, written: str) -> None:
        """Only the text shows which decimals may be rounded: those with six places, and three significant digits."""
        decimals = [text for text in _ROUNDED.findall(written) if len(text.replace(".", "").lstrip("0")) >= 3]
        self._places = {sympy.Rational(text): len(text.partition(".")[2]) for text in decimals}

    def equal(self, gold: Any, given: Any) -> bool:
        if _is_equation(given) and not _is_equation(gold):
            given = _relations(given)[-1].rhs
        elif _is_assignment(gold) and not _relations(given):
            gold = _relations(gold)[-1].rhs
        if _relations(gold) or _relations(given):
            return self._same_relations(gold, given)
        if isinstance(gold, sympy.Set | sympy.Tuple) or isinstance(given, sympy.Set | sympy.Tuple):
            return self._same_collections(gold, given)
        if gold == given:
            return not gold.has(sympy.zoo, sympy.nan)
        gold, given = _exact(gold), _exact(given)
        if gold.is_Matrix or given.is_Matrix:
            return gold.is_Matrix and given.is_Matrix and gold.shape == given.shape and self._in_order(gold, given)
        return _same_scalars(gold, given) or self._rounds(gold, given) or self._rounds(given, gold)

    def _in_order(self, gold: Sequence[Any], given: Sequence[Any]) -> bool:
        return len(gold) == len(given) and all(map(self.equal, gold, given))

    def _in_any_order(self, gold: Sequence[Any], given: Sequence[Any]) -> bool:
        has_all = all(any(self.equal(wanted, said) for said in given) for wanted in gold)
        return has_all and all(any(self.equal(wanted, said) for wanted in gold) for said in given)

    def _same_collections(self, gold: Any, given: Any) -> bool:
        if isinstance(gold, sympy.Interval) and isinstance(given, sympy.Interval):
            return gold.args[2:] == given.args[2:] and self._in_order(gold.args[:2], given.args[:2])
        wanted, said = _members(gold), _members(given)
        if wanted and said:
            ordered = any(isinstance(side, sympy.Tuple | sympy.Interval) for side in (gold, given))
            names = {member.lhs for member in wanted if _is_assignment(member) and member.is_Equality}
            ordered |= len(names) > 1 and not any(map(_relations, said))  # `x=1, y=2` is not `2, 1`.
            return self._in_order(wanted, said) if ordered else self._in_any_order(wanted, said)
        if not (isinstance(gold, sympy.Set) and isinstance(given, sympy.Set)):
            return False
        gold, given = _exact(gold), _exact(given)
        if isinstance(gold, sympy.Union) and isinstance(given, sympy.Union):
            return self._in_any_order(gold.args, given.args)
        return gold == given or bool(gold.symmetric_difference(given).is_empty)

    def _same_relations(self, gold: Any, given: Any) -> bool:
        wanted, said = _relations(gold), _relations(given)
        if _is_assignment(gold) and _is_assignment(given) and wanted[0].lhs == said[0].lhs:
            return self.equal(wanted[-1].rhs, said[-1].rhs)
        if len(wanted) == len(said) and all(any(self._same_relation(a, b) for b in said) for a in wanted):
            return True
        if _is_equation(gold) or not wanted or len(gold.free_symbols | given.free_symbols) != 1:
            return False
        return self.equal(_solutions(gold), _solutions(given) if said else given)

    def _same_relation(self, gold: Any, given: Any) -> bool:
        """One is the other times a constant, which for an inequality is positive."""
        gold, given = (side.reversed if side.rel_op in (">", ">=") else side for side in (gold, given))
        if gold.rel_op != given.rel_op:
            return False
        if self._in_order(gold.args, given.args):
            return True
        if not gold.free_symbols:
            return False
        factor = sympy.simplify((_exact(gold.lhs) - _exact(gold.rhs)) / (_exact(given.lhs) - _exact(given.rhs)))
        return bool(factor.is_number and (factor.is_positive or (factor.is_negative and "<" not in gold.rel_op)))

    def _rounds(self, decimal: Any, value: Any) -> bool:
        places = self._places.get(abs(decimal))
        if places is None or not (value.is_number and value.is_real) or places == self._places.get(abs(value)):
            return False
        error = ((value - decimal) * sympy.sign(decimal) * 10**places).evalf()  # In units of the last place.
        is_cut_off = places > 6 and 0 <= error < 1
        is_float_noise = abs(error) < abs(decimal) * 10**places / 10**15  # As in 0.30000000000000004.
        return bool(2 * abs(error) <= 1 or is_cut_off or is_float_noise)


def _same_scalars(gold: Any, given: Any) -> bool:
    if gold.has(sympy.zoo, sympy.nan):
        return False
    difference = gold - given
    if difference.is_Number:
        return gold == given or difference == 0
    # Simplifying misses some identities between constants. The limit is relative, since the answer may be tiny.
    if difference.is_number and difference.is_finite and abs(difference.evalf()) * 10**80 < min(abs(gold.evalf()), 1):
        return True
    return sympy.simplify(difference) == 0


def _exact(value: Any) -> Any:
    """Worked out, with each decimal as the fraction that it spells."""
    for part in value if isinstance(value, sympy.MatrixBase) else [value]:
        for node in sympy.postorder_traversal(part):
            if _digits(node) > MAX_DIGITS:
                raise OverflowError("This number is too large to work out.")
    return value.xreplace({number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)}).doit()


def _digits(node: Any) -> float:
    """Roughly, and without working the number out."""
    if isinstance(node, sympy.factorial) and node.is_number:
        return 5 * float(abs(node.args[0].evalf()))
    if isinstance(node, sympy.Pow) and node.exp.is_number:
        base = abs(node.base.evalf()) if node.base.is_number else 10
        return float(abs(node.exp.evalf())) * max(float(abs(sympy.log(base or 1))) / 2.3, 1)
    return 0


def _relations(value: Any) -> list[Any]:
    """The links of a chain such as `1 < x < 2`, in the order written."""
    if isinstance(value, sympy.And):
        return list(getattr(value, "_unsorted_args", value.args))
    return [value] if isinstance(value, Relational) else []


def _is_equation(value: Any) -> bool:
    return {relation.rel_op for relation in _relations(value)} == {"=="}


def _is_assignment(value: Any) -> bool:
    return _is_equation(value) and is_expr_of_only_symbols(_relations(value)[0].lhs)


def _members(value: Any) -> list[Any]:
    """In the order written. The parser takes the pair `(1, 2)` for an open interval. Other infinite sets have none."""
    if isinstance(value, sympy.Interval):
        return [value.start, value.end] if value.is_open else []
    if isinstance(value, sympy.FiniteSet | sympy.Tuple):
        return list(getattr(value, "_unsorted_args", value.args))
    return [] if isinstance(value, sympy.Set) else [value]


def _solutions(inequalities: Any) -> Any:
    """Of one unknown, which may be written `f(x)`."""
    unknown = {call: sympy.Symbol(str(call), real=True) for call in inequalities.atoms(AppliedUndef)}
    return sympy.Intersection(*(_exact(part.xreplace(unknown)).as_set() for part in _relations(inequalities)))
