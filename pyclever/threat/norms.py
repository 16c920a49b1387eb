import math
from numbers import Real
from typing import Any

_SPELLINGS = {"1": 1.0, "2": 2.0, "inf": math.inf, "infinity": math.inf, "∞": math.inf}


def parse_norm(norm: Any) -> float:
    """1, 2 or inf, from a number or a name such as "inf", "Linf" or "l2"."""
    if isinstance(norm, str):
        norm = _SPELLINGS.get(norm.strip().lower().removeprefix("l").removeprefix("_"), norm)
    if isinstance(norm, bool) or not isinstance(norm, Real) or float(norm) not in _SPELLINGS.values():
        raise ValueError(f'norm must be 1, 2 or inf (also spelt "l1", "l2", "inf", "Linf"), got {norm!r}')
    return float(norm)


def dual(norm: float) -> float:
    return {1.0: math.inf, 2.0: 2.0, math.inf: 1.0}[norm]


def norm_name(norm: float | str) -> str:
    """Any other threat model has a name already."""
    return norm if isinstance(norm, str) else f"L{norm:g}"
