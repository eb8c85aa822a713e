"""Kubernetes writes a count of 2000 as 2k."""

import re
from decimal import Decimal

_FORM = re.compile(
    r"([+-]?[0-9]{0,30}\.?[0-9]{0,30})(?:([numkMGTPE]|[KMGTPE]i)|[eE]([+-]?[0-9]{1,2}))?"
)
_THOUSANDS = {"n": -3, "u": -2, "m": -1, "k": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6}


def parse_quantity(value: object) -> Decimal:
    match = _FORM.fullmatch(str(value))
    if not (match and match[1].strip("+-.")):
        raise ValueError(f"{str(value)[:40]!r} is no quantity")
    number, suffix, exponent = Decimal(match[1]), match[2] or "", int(match[3] or 0)
    if suffix.endswith("i"):
        return number * Decimal(1024) ** ("KMGTPE".index(suffix[0]) + 1)
    return number.scaleb(3 * _THOUSANDS.get(suffix, 0) + exponent)
