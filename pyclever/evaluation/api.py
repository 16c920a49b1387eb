import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from pyclever.adapter.inputs import as_batch, as_labels
from pyclever.adapter.model import Model
from pyclever.adapter.modules import in_eval_mode
from pyclever.adapter.outputs import Output, require_plain_output
from pyclever.adapter.random_state import random_state_kept
from pyclever.adapter.session import PRECISIONS, adapted
from pyclever.arguments import count, flag, non_negative, one_of, whole_number
from pyclever.attacks.api import Attack
from pyclever.attacks.catalogue import WITHOUT_GRADIENTS, Budget
from pyclever.defences.defended import Defended, known_layout
from pyclever.defences.shield.base import Shield
from pyclever.errors import NoGradientError, name_of, warn
from pyclever.evaluation.loop import run_stages, warn_of
from pyclever.evaluation.plans import needs_gradients, parse_attacks, repeated_non_adaptively, spelt_out
from pyclever.evaluation.preparing import prepared
from pyclever.evaluation.result import Evaluation
from pyclever.evaluation.shielded import Shielded
from pyclever.evaluation.stages import AttackOptions, InputBlock, Stage, behind_defence, direct
from pyclever.layouts import agreed_layout, layout_of
from pyclever.progress import reporting
from pyclever.threat.bounds import Bounds
from pyclever.threat.flows import parse_threat
from pyclever.threat.targets import parse_target


def evaluate(
    model: Callable[[Tensor], Any],
    x: Any,
    y: Any,
    *,
    eps: float | str | Sequence[float | str],
    attack: Any = "auto",
    norm: float | str = "inf",
    target: Any = None,
    bounds: Any = (0.0, 1.0),
    seed: int = 0,
    adaptive: bool = True,
    transform: Callable[[Tensor], Any] | None = None,
    output: int | str = "auto",
    output_kind: str = "auto",
    eight_bit: bool = False,
    layout: str | None = None,
    steps: int = 100,
    queries: int = 5000,
    restarts: int = 1,
    eot: int = 20,
    chunk: int | None = None,
    precision: str = "auto",
    keep_adversarial: bool = True,
    progress: bool | Callable[[float], object] = False,
) -> Evaluation:
    """Measure clean accuracy, attack success rate and robust accuracy, with confidence intervals.

    Several attacks give the worst case, input by input. An example counts only after its norm, its bounds and its
    class have been checked on the real model. Robust accuracy is an upper bound: a stronger attack may find more.

    Args:
        model: As for clever(), or a Defended, a MultiShield or a NeuralRejection.
        x, bounds, output, output_kind, chunk, precision, progress: As for clever().
        y: The true classes, N integers.
        eps: The largest distance of an example, such as 0.1 or "8/255". Several give a curve.
        attack: "auto" is APGD-CE, targeted APGD, the minimum-norm attack and Square, in the manner of AutoAttack
            (arXiv 2003.01690). The single attacks are "fgsm", "pgd", "momentum-pgd", "apgd-ce", "apgd-dlr", "apgd-t",
            "fmn", "square", "nes", "ssim", "stadv", "noise", and for videos "flicker" and "sparse-frames". An Attack
            sets their options, and also makes "universal" and "transfer". A function (model, x, y, eps) that returns
            examples shaped like x is an attack too; with a target, its y holds the targets. A list runs several.
        norm: 1, 2 or inf; also "l1", "l2", "inf", "Linf". "flow" moves pixels, by at most eps along each axis.
        target: None for any wrong class; a class; a class for each input; "top2", "least_likely" or "random".
        seed: From 0 to 2**64 - 1. An input's random draws depend on the seed and its own values alone.
        adaptive: Whether the attack knows the defence. Against a shield it then drives the classifier and the detector
            to one wrong class. False attacks the classifier without its defence or transform, which flatters those.
        transform: A step without gradients before the model. Attacks pass through it as if it were the identity (BPDA).
        eight_bit: Round every example to 256 levels between the bounds, and within eps, before it is judged.
        layout: "CTHW" or "TCHW", for videos whose shape does not tell.
        steps: Of each gradient attack.
        queries: Of Square and NES.
        restarts: Tries of each attack that has a random start.
        eot: For a random model, the draws over which each gradient is averaged.
        keep_adversarial: False saves the memory of the examples.

    Returns:
        An Evaluation.

    Raises:
        ValueError, TypeError: For a bad argument, or a model that cannot be attacked. An exception in an attack or in
            the model is passed on.

    Example:
        >>> import torch
        >>> x = torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]])  # The larger element is the class.
        >>> result = evaluate(lambda x: 5 * x, x, [0, 0, 0], norm="inf", eps=0.2)
        >>> result.status, result.attack_success_rate
        (('robust', 'broken', 'misclassified'), 0.5)
    """
    x = as_batch(x)
    norm, box = parse_threat(norm), Bounds.parse(bounds, x.shape[1:])
    box.require_inside(x)
    labels, attacks = as_labels(y, len(x)), parse_attacks(attack, norm)
    options = AttackOptions(
        attacks=attacks,
        norm=norm,
        eps=_budgets(eps, x.shape),
        target=parse_target(target, len(x)),
        bounds=box,
        seed=whole_number("seed", seed, least=0, most=2**64 - 1),
        budget=Budget(count("steps", steps), count("queries", queries), count("restarts", restarts)),
        eot=count("eot", eot),
        chunk=None if chunk is None else whole_number("chunk", chunk, least=1),
        keep_adversarial=flag("keep_adversarial", keep_adversarial),
        eight_bit=flag("eight_bit", eight_bit),
    )
    one_of("precision", precision, PRECISIONS)
    reading = Output.parse(output, output_kind)
    if isinstance(model, Shield):
        require_plain_output(reading)
    if options.eight_bit and not all(side.isfinite().all() for side in box.sides):
        raise ValueError("eight_bit needs finite bounds, between which it puts 256 levels")
    defended = model if isinstance(model, Defended) else None
    layout = layout_of(x.shape[1:], agreed_layout(layout, known_layout(model)))
    # A model without a defence has nothing to hide from the attack.
    adaptive = flag("adaptive", adaptive) or (transform is None and not isinstance(model, Shield | Defended))

    @contextmanager
    def adapt(
        function: Any, *, gradients: bool = True, transform: Any = transform, output: Output = reading
    ) -> Iterator[Model]:
        how: dict[str, Any] = {"transform": transform, "gradients": gradients, "output": output}
        with ExitStack() as session:
            try:
                one = session.enter_context(adapted(function, x, box.sides, precision, options.seed, **how))
            except NoGradientError as error:
                raise NoGradientError(f"{error} These attacks need none: {', '.join(WITHOUT_GRADIENTS)}.") from error
            yield replace(one, layout=layout)

    def guarded(one: Model) -> Model:
        return one if defended is None else defended._before(one, x)

    with ExitStack() as stack:
        if isinstance(model, Shield):
            shielded = Shielded.open(model, adapt, stack, gradients=needs_gradients(attacks), adaptive=adaptive)
            net, attacked, stages = shielded.whole, shielded.classifier, shielded.stages
            warn_of(replace(net, probabilities=attacked.probabilities, doubts=attacked.doubts), options)
        else:
            if defended is not None:
                stack.enter_context(in_eval_mode(defended))
            inner = model if defended is None else defended._bare
            plain = stack.enter_context(adapt(inner, gradients=needs_gradients(attacks)))
            warn_of(plain, options)
            net, bare = guarded(plain), plain
            if transform is not None:
                bare = stack.enter_context(adapt(inner, gradients=needs_gradients(attacks), transform=None))
            attacked = net if adaptive else bare
            stages = partial(_stages, net, bare, adaptive, spelt_out(attacks, norm, bare))

        def stand_in(surrogate: Any) -> Model:
            try:
                found = stack.enter_context(
                    adapt(surrogate, transform=transform if adaptive else None, output=Output())
                )
            except Exception as error:
                error.add_note("This is the surrogate, which must take the inputs of the model that is attacked.")
                raise
            for doubt in found.doubts:
                warn(f"Of the surrogate: {doubt}")
            return guarded(found) if adaptive else found

        if net.random:  # A defence's draws are seeded too.
            stack.enter_context(random_state_kept(net.device))
        ready = [prepared(one, attacked, x, options, stand_in) for one in spelt_out(attacks, norm, attacked)]
        options, advance = replace(options, attacks=ready), stack.enter_context(reporting(progress, len(x)))
        outcomes = run_stages(net if isinstance(model, Shield) else attacked, stages, x, labels, options, advance)
    settings = {
        "norm": norm,
        "eps": options.eps,
        "attack": [name_of(one) for one in options.attacks],
        "target": options.target,
        "bounds": box.describe(),
        "seed": options.seed,
        **vars(options.budget),
        "eot": options.eot if net.random else None,
        **({"threshold": model.threshold} if isinstance(model, Shield) else {}),
        "defence": None if defended is None else defended._describe(),
        "eight_bit": options.eight_bit,
        **net.describe(precision),
    }
    _, asked = outcomes.popitem()
    asked.warn_of_doubts()
    parts = {name: part.result({**settings, "adaptive": name != "non-adaptive"}, {}) for name, part in outcomes.items()}
    fitted = (one.options.get("perturbation") for one in options.attacks if isinstance(one, Attack))
    return asked.result(
        {**settings, "adaptive": adaptive}, parts, next((one for one in fitted if one is not None), None)
    )


def _stages(
    defended: Model, bare: Model, adaptive: bool, unaware: Sequence[Any], block: InputBlock
) -> dict[str, Stage]:
    if defended is bare:
        return {"classifier": direct(block, block.criterion(block.victim(bare)))}
    non_adaptive = repeated_non_adaptively(unaware) if adaptive else block.options.attacks
    return {"defended": behind_defence(block, defended, bare, non_adaptive, adaptive=adaptive)}


def _budgets(eps: Any, shape: Sequence[int]) -> list[float]:
    """The points of the curve, for a batch of this shape."""
    is_array = isinstance(eps, Tensor | np.ndarray) and eps.ndim > 0
    one_each = "One eps serves every input and every feature. To give features different budgets, rescale them."
    if is_array and math.prod(eps.shape[1:]) > 1:
        raise ValueError(f"eps of shape {tuple(eps.shape)} is no number and no list of numbers. {one_each}")
    given = [
        non_negative("eps", one.item() if is_array else one)
        for one in (eps if is_array or isinstance(eps, list | tuple) else [eps])
    ]
    if not given:
        raise ValueError("eps is empty")
    values = sorted(set(given))
    is_ordered, own = given in (values, values[::-1]), tuple(eps.shape) if is_array else (len(given),)
    if len(values) > 1 and (
        (is_array and (own == tuple(shape[1:]) or len(own) > 1))
        or (not is_ordered and own in (tuple(shape[1:]), (shape[0],)))
    ):
        warn(
            f"eps has an entry for each feature or each input, but its values are taken as the points of a curve. "
            f"{one_each} If you mean a curve, pass a list in rising order."
        )
    return values
