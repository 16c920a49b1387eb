import math
from numbers import Real
from typing import Any

_SPELLINGS = {"1": 1.0, "2": 2.0, "inf": math.inf, "infinity": math.inf, "∞": math.inf}


def parse_norm(norm: Any) -> float:
    """1, 2 or inf, from a number or a name such as "inf", "Linf" or "l2"."""
    number = _SPELLINGS.get(_bare(norm), norm) if isinstance(norm, str) else norm
    if isinstance(number, bool) or not isinstance(number, Real) or float(number) not in _SPELLINGS.values():
        hint = ". L0 is for attacks alone: use evaluate()" if is_l0(norm) else ""
        raise ValueError(f'norm must be 1, 2 or inf (also spelt "l1", "l2", "inf", "Linf"), got {norm!r}{hint}')
    return float(number)


def is_l0(norm: Any) -> bool:
    if isinstance(norm, str):
        return _bare(norm) == "0"
    return isinstance(norm, Real) and not isinstance(norm, bool) and float(norm) == 0


def _bare(name: str) -> str:
    return name.strip().lower().removeprefix("l").removeprefix("_")


def dual(norm: float) -> float:
    return {1.0: math.inf, 2.0: 2.0, math.inf: 1.0}[norm]


def norm_name(norm: float | str) -> str:
    """Any other threat model has a name already."""
    return norm if isinstance(norm, str) else f"L{norm:g}"
