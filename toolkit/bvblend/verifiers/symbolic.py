"""Whether two tidy answers are the same, by Math-Verify. This runs in a worker, since it may never finish."""

import logging
import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify

from bvblend.verifiers.numbers import Number

# Units are already gone; Math-Verify's own rule would also drop variables such as the m of 2m.
_LATEX = [LatexExtractionConfig(normalization_config=NormalizationConfig(malformed_operators=True, nits=True))]
logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off


def equivalent(gold: str, answer: str) -> bool:
    try:
        expected, given = _parsed(gold), _parsed(answer)
        if expected is None or given is None:
            return False
        if isinstance(given, sympy.Equality) and _is_number(expected):
            given = given.rhs
        if _is_number(expected) and _is_number(given) and "%" not in gold + answer:
            number = Number.read(gold)
            if number and number.rounded:
                return number.accepts(Number(Fraction(str(given.evalf(30)))))
            # Math-Verify takes any two tiny numbers for equal, and is slow to give up on unequal ones.
            a, b = expected.evalf(30), given.evalf(30)
            if a.is_finite and b.is_finite and a != 0 and abs(a - b) > 1e-20 * abs(a):
                return False
        return bool(verify(expected, given, float_rounding=30, numeric_precision=60, timeout_seconds=None))
    except Exception:  # SymPy has many ways to reject nonsense
        return False


@lru_cache(maxsize=4096)
def _parsed(answer: str) -> Any:
    # Decimals become fractions, so that they compare exactly and not to six places.
    exact = re.sub(r"(\d*)\.(\d+)", lambda x: rf"\frac{{{int(x[1] + x[2])}}}{{{10 ** len(x[2])}}}", answer)
    exact = re.sub(r"(?<![\d.])0+(?=\d)", "", exact).replace("%", r"\%")
    found = parse(rf"\boxed{{{exact}}}", _LATEX, "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _is_number(expression: Any) -> bool:
    return isinstance(expression, sympy.Expr) and bool(expression.is_number)


equivalent(r"\frac{x}{2}", r"\sqrt{2} + 1")  # load the parser and the simplifier once, before any limit applies
