"""Kubernetes quantities as exact integers: thousandths for cpu, whole units for the rest."""

import functools
import math
import re
from collections.abc import Mapping
from fractions import Fraction

Amounts = Mapping[str, int]

_BINARY = {f"{letter}i": 1024 ** (power + 1) for power, letter in enumerate("KMGTPE")}
_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_QUANTITY = re.compile(r"([+-]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40}))(?:[eE]([+-]?\d{1,2})|([KMGTPE]i|[numkMGTPE]?))")


@functools.lru_cache(maxsize=4096)
def exact(value: str | int | float) -> Fraction:
    match = _QUANTITY.fullmatch(str(value))
    if not match:
        raise ValueError(f"{value!r} is not a quantity such as 8, 500m or 16Gi")
    number, exponent, suffix = match.groups()
    if suffix in _BINARY:
        return Fraction(number) * Fraction(_BINARY[suffix])
    return Fraction(number) * Fraction(10) ** (int(exponent) if exponent else _DECIMAL[suffix])


@functools.lru_cache(maxsize=4096)
def parse(resource: str, value: str | int | float) -> int:
    return math.ceil(exact(value) * (1000 if resource == "cpu" else 1))


def parse_all(values: Mapping[str, str | int | float]) -> dict[str, int]:
    return {resource: parse(resource, value) for resource, value in values.items()}


def show(resource: str, amount: int) -> str:
    if resource == "cpu":
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    if amount and (resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-")):
        for suffix, size in reversed(_BINARY.items()):
            if amount % size == 0:
                return f"{amount // size}{suffix}"
    return str(amount)
