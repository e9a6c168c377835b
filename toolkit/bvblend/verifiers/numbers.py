"""Tidying a mathematical answer, and reading it exactly if it is a plain number."""

import re
from dataclasses import dataclass
from fractions import Fraction

# A gold with this many decimal places and significant digits is taken to be rounded.
_ROUNDED_DIGITS = 6
RELATIVE_TOLERANCE = Fraction("1e-5")
_MAX_DIFFERENCE = Fraction("1e-4")  # so that the tolerance never spans whole numbers

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "⁄": "/", "π": r"\pi ", "∞": r"\infty "}
    | {"≤": r"\le ", "≥": r"\ge ", "±": r"\pm ", "∪": r"\cup ", "²": "^2", "³": "^3", "％": "%", "，": ",", "．": "."}
    | {"½": " 1/2", "¼": " 1/4", "¾": " 3/4", "⅓": " 1/3", "⅔": " 2/3", "\u00a0": " ", "\u202f": " ", "\u2009": " "}
    | {chr(ord("０") + digit): str(digit) for digit in range(10)}
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\", "\0"),  # a row's end in a matrix, kept out of the way of the rules below
        (r"\\?[$€£¥₹]|\\[()\[\]]|\\(?:left|right|displaystyle)(?![a-z])|\\!|(?<!\w)\*\*|\*\*(?!\s*[\w(-])|`", ""),
        (r"\^\s*\{?\\circ\}?|\\degree|°[CF]?", ""),
        (r"\\(?:text|textbf|textit|textrm|textnormal|mbox|mathrm|mathbf)\s*\{([^{}]*)\}", r" \1 "),
        (r"(?<=\d)(?:\{,\}|\\,)(?=\d{3})", ","),
        (r"\\[,;: ]|\\q?quad|~", " "),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\%|\bper ?cent\b", "%"),
        (r"\*\*", "^"),
        (r"√\s*(?:\(([^()]*)\)|([\d.]+|\w))|(?<![\\a-z])sqrt\s*\(([^()]*)\)", r"\\sqrt{\1\2\3}"),
        (r"(?<![\\a-zA-Z])pi(?![a-zA-Z])", r"\\pi"),
        (r"\s+", " "),
        ("\0", r"\\\\"),
    ]
]

DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\ ?
    (?: (?P<whole>\d+)?\ ?\\frac\ ?(?:\{{(?P<top>-?(?:{DECIMAL}))\}}|(?P<top1>\d))
                                \ ?(?:\{{(?P<bottom>-?(?:{DECIMAL}))\}}|(?P<bottom1>\d))
      | (?:(?P<whole2>\d+)\ )?(?P<top2>{DECIMAL})\ ?/\ ?(?P<bottom2>{DECIMAL})
      | (?P<decimal>[1-9]\d{{0,2}}(?:\ \d{{3}})+|{DECIMAL})
        (?: [eE](?P<power>[-+]?\d{{1,3}}) | \ ?(?:\\times|\\cdot|[x*])\ ?10\^[{{(]?(?P<power2>[-+]?\d{{1,3}})[}})]? )?
    )\ ?(?P<scale>hundred|thousand|million|billion|trillion|dozen)?\ ?(?P<percent>%)?""",
    re.VERBOSE | re.ASCII,
)
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "dozen": 12}
_SHORT_UNITS = "[cmk]?m|[mk]?g|m[lL]|ft|in|yd|mi|hr|lb|oz|sq"
_UNIT = re.compile(
    rf"(?:(?<=[\d}})%])|(?<=\\pi)) (?P<words>(?:[a-zA-Z]{{3,}}|{_SHORT_UNITS})\b[a-zA-Z ./'-]*(?:\^\{{?[23]\}}?)?)$"
    r"|(?<=\d)(?:cm|mm|km|kg|mph|st|nd|rd|th| [hsL]|[\u4e00-\u9fff]{1,3})$"
)
# Words after a number that change its value or add another, and so are no unit.
_NOT_A_UNIT = re.compile(
    r"\b(?:or|and|not|maybe|perhaps|plus|minus|squared|cubed|factorial|half|halves|thirds?|fifths?|tenths?"
    rf"|least|most|than|sin|cos|tan|log|sqrt|xyz|abc|[ap]\.?m|(?:{'|'.join(_SCALES)})(?:s|ths?)?)\b",
    re.IGNORECASE,
)


def tidy(answer: str) -> str:
    """The answer without what only dresses it: delimiters, spacing, currency and degree signs, and text commands."""
    answer = answer.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    return answer.strip().removesuffix(".").strip()


def without_unit(answer: str) -> str:
    answer = re.sub(rf"(\d (?:{'|'.join(_SCALES)})) [a-z]+$", r"\1", answer)
    unit = _UNIT.search(answer)
    return answer if unit is None or _NOT_A_UNIT.search(unit[0]) else answer[: unit.start()]


@dataclass(frozen=True)
class Number:
    value: Fraction
    percent: bool = False
    rounded: bool = False

    @classmethod
    def read(cls, answer: str) -> "Number | None":
        """The value of a tidy answer that is an integer, a decimal, a fraction or a mixed number."""
        match = _NUMBER.fullmatch(answer)
        if match is None:
            return None
        parts = {name.rstrip("12"): re.sub("[, ]", "", text) for name, text in match.groupdict().items() if text}
        if "bottom" in parts and not Fraction(parts["bottom"]):
            return None
        if "decimal" in parts:
            value = Fraction(parts["decimal"]) * Fraction(10) ** int(parts.get("power", 0))
        else:
            value = int(parts.get("whole", 0)) + Fraction(parts["top"]) / Fraction(parts["bottom"])
        value *= _SCALES.get(parts.get("scale", ""), 1) * (-1 if parts.get("sign") == "-" else 1)

        whole, _, places = parts.get("decimal", "").partition(".")
        places = places.rstrip("0")
        rounded = min(len(places), len((whole + places).lstrip("0"))) >= _ROUNDED_DIGITS
        return cls(value, "percent" in parts, rounded)

    def accepts(self, answer: "Number") -> bool:
        """Whether an answer matches this gold. A percent sign on one side alone may or may not have been meant."""
        values = [answer.value]
        if self.percent != answer.percent:
            values.append(answer.value * 100 if self.percent else answer.value / 100)
        tolerance = min(abs(self.value) * RELATIVE_TOLERANCE, _MAX_DIFFERENCE) if self.rounded else 0
        return any(abs(value - self.value) <= tolerance for value in values)
