"""The trials on a GPU. Nothing replaces the plain engine in float32 there until it has matched it and been faster."""

from dataclasses import replace
from functools import cached_property

from pyclever.adapter.chunks import MOST_GPU_POINTS, chunk_in_free_memory
from pyclever.engines.base import ClassPairs
from pyclever.engines.precision import CHECKED_POINTS, REDUCED, PrecisionCheck
from pyclever.engines.select import COMPILED, EngineSelector, Variant
from pyclever.engines.tensor_core.engine import TILES
from pyclever.engines.trials import Choice, Trials
from pyclever.threat.balls import Balls

_SECONDS_A_KERNEL, _FEWEST_KERNELS = 1.0, 5  # To compile one, and for a network.
_MOST_BYTES = 2**33  # For tensor_core. A step then takes far longer than its launches.


def chunk_of_tensor_core(selector: EngineSelector, variant: Variant, asked: int | None) -> int:
    if asked:
        return min(asked, MOST_GPU_POINTS)  # More would overflow the kernels' grids.
    program = selector.program(variant)
    assert program is not None
    return chunk_in_free_memory(selector.plain.model.device, program.bytes_a_point(), _MOST_BYTES)


class GpuSearch:
    """For the user's `engine`, `precision` and `chunk`, and the precision of a resumed run's `earlier` rows."""

    def __init__(
        self, selector: EngineSelector, balls: Balls, pairs: ClassPairs,
        engine: str, precision: str, chunk: int | None, earlier: str | None,
    ) -> None:  # fmt: skip
        self._selector, self._sample, self._engine, self._chunk = selector, (balls, pairs), engine, chunk
        self._reduced = [one for one in REDUCED if engine == precision == "auto" and earlier in (None, one)]
        self._verdicts: dict[Variant, tuple[bool, str]] = {}
        self._notes: list[str] = []

    def hold(self, trials: Trials) -> None:
        if "float16" in self._reduced:
            self._try_tensor_core(trials, Variant("tensor_core", "float16"))
        if self._engine == "auto":
            names = (
                ("folded", "plain") if self._chunk else ("folded", "stacked", "plain")
            )  # Stacking takes more memory.
            for precision in (*self._reduced, None):
                if precision and not trials.affords(CHECKED_POINTS):
                    self._notes.append(f"not {precision}: the run is too short to pay for checking it")
                    continue
                for variant in (Variant(name, precision) for name in names):
                    if variant != Variant("plain") and not self._try(trials, variant, self._selector.plain.chunk):
                        break
                if trials.best.variant.precision:
                    break
        best = trials.best.variant
        if best.name == "tensor_core" and (program := self._selector.program(best)):
            for tiles in TILES[program.dtype][1:]:
                self._try_tensor_core(trials, replace(best, tiles=tiles))
        elif self._chunk is None:
            while trials.attempt(replace(trials.best, chunk=trials.best.chunk // 2)):
                pass
        if trials.skipped and len(trials.winners) == 1:
            self._notes.append(f"the run is too short to pay for timing {', '.join(map(str, trials.skipped))}")
        elif self._engine == "auto" and len(trials.winners) == 1:
            self._notes.append("no other engine was both faster and exact enough")

    def admits(self, choice: Choice) -> bool:
        """Whether it matches the original, and a precision that the user did not ask for is good enough."""
        variant, engine = choice.variant, self._selector.engine(choice.variant)
        if engine is None or variant.precision not in self._reduced:
            return engine is not None
        if variant not in self._verdicts:
            check = self._check
            try:
                self._verdicts[variant] = check.verdict(engine, choice.chunk)
            except Exception as error:  # The original has just run on the same points.
                self._selector.refuse(variant, error)
                return False
        return self._verdicts[variant][0]

    def notes(self, choice: Choice) -> list[str]:
        checks = [
            f"{variant}: {words}" if passed else f"not {variant}: {words}"
            for variant, (passed, words) in self._verdicts.items()
            if not passed or variant == choice.variant
        ]
        return [*self._notes, *checks]

    @cached_property
    def _check(self) -> PrecisionCheck:
        return PrecisionCheck(self._selector.plain, *self._sample)

    def _try(self, trials: Trials, variant: Variant, chunk: int) -> bool:
        """Returns False if the variant won, but is not exact enough."""
        if (won := trials.faster(Choice(variant, chunk))) is None:
            return True
        if admitted := self.admits(won[0]):
            trials.accept(*won)
        return admitted

    def _try_tensor_core(self, trials: Trials, variant: Variant) -> None:
        selector, chunk = self._selector, self._chunk
        # Lowering takes time too, so it begins only if the least that may follow can be afforded.
        affordable = trials.affords(CHECKED_POINTS, 0 if COMPILED else _SECONDS_A_KERNEL * _FEWEST_KERNELS)
        if affordable and selector.program(variant) is None:
            return
        if affordable:
            chunk, new = chunk_of_tensor_core(selector, variant, chunk), selector.kernels(variant) - COMPILED
            affordable = trials.affords(6 * chunk + CHECKED_POINTS, _SECONDS_A_KERNEL * len(new))
        if not affordable or chunk is None:
            self._notes += [f"not {variant}: the run is too short to pay for compiling it"] * (variant.tiles is None)
            return
        # Its time was granted above, however long the compiler has taken since.
        if (won := trials.timed(Choice(variant, chunk))) and self.admits(won[0]):
            trials.accept(*won)
        elif not won and variant.tiles is None and variant not in self._selector.refusals:
            self._notes.append(f"not {variant}: it was no faster in a trial")
