"""The defences by name, with their options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyclever.adapter.bpda import bypass
from pyclever.arguments import checked_options, one_of, positive_number, whole_number
from pyclever.defences import coding, spatial, temporal
from pyclever.layouts import as_frames, from_frames, time_axis

Step = Callable[[Tensor], Tensor]


def _odd(name: str, value: Any) -> int:
    if whole_number(name, value, least=3) % 2 == 0:
        raise ValueError(f"{name} must be odd, got {value}")
    return value


OPTIONS: dict[str, dict[str, tuple[Any, Callable[[str, Any], Any]]]] = {  # Each with its default and its check.
    "blur": {"sigma": (1.0, positive_number)},
    "crop": {"scale": (0.8, partial(positive_number, most=1))},
    "rotation": {"degrees": (15.0, partial(positive_number, most=180))},
    "flip": {"probability": (0.5, partial(positive_number, most=1))},
    "jpeg": {"quality": (75, partial(whole_number, least=1, most=100))},
    "bit-depth": {"bits": (3, partial(whole_number, least=1, most=16))},
    "smoothing": {"sigma": (0.25, positive_number), "votes": (101, partial(whole_number, least=1))},
    "temporal-median": {"window": (3, _odd)},
    "shuffle": {"window": (4, partial(whole_number, least=2))},
}
_SPATIAL: dict[str, Callable[..., Tensor]] = {
    "blur": spatial.blur,
    "crop": spatial.crop,
    "rotation": spatial.rotation,
    "flip": spatial.flip,
}
_TEMPORAL = {"temporal-median": temporal.median, "shuffle": temporal.shuffle}


@dataclass(frozen=True)
class BuiltInDefence:
    """Gradients pass it as they are, or as if it were the identity where it has none."""

    name: str
    options: Mapping[str, Any]
    bounds: tuple[float, float] | None
    layout: str | None
    clips: int  # That follow each other in one input.

    @staticmethod
    def checked(name: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        return checked_options(one_of("defence, unless it is a function,", name, OPTIONS), options, OPTIONS[name])

    @property
    def random(self) -> bool:
        return self.name in ("crop", "rotation", "smoothing", "shuffle") or self.options.get("probability", 1) < 1

    @property
    def codes(self) -> bool:
        return self.name in ("jpeg", "bit-depth")

    def __call__(self, x: Tensor) -> Tensor:
        if self.name in _SPATIAL:
            return _SPATIAL[self.name](x, **self.options)
        if self.name in _TEMPORAL:
            time_axis(x.shape[1:], self.layout, f"the defence {self.name}")
            frames = as_frames(x, self.layout)
            changed = _TEMPORAL[self.name](frames.unflatten(1, (self.clips, -1)).flatten(0, 1), **self.options)
            return from_frames(changed.reshape(frames.shape), x, self.layout)
        if self.name == "smoothing":
            return x + self.options["sigma"] * torch.randn_like(x)
        return bypass(self._coded, x, x)

    def _coded(self, x: Tensor) -> Tensor:
        if self.bounds is None:
            raise ValueError(f"the defence {self.name} needs the inputs' range, but bounds is None")
        lower, upper = self.bounds
        unit = (x - lower) / (upper - lower)
        if (unit - 0.5).abs().max() > 0.501:
            raise ValueError(
                f"the defence {self.name} got values from {x.min():g} to {x.max():g}: give Defended the inputs' bounds"
            )
        code = partial(coding.jpeg, layout=self.layout) if self.name == "jpeg" else coding.bit_depth
        return lower + (upper - lower) * code(unit.clamp(0, 1), **self.options)
