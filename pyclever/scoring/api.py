from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from pyclever.adapter.outputs import Output, require_plain_output
from pyclever.adapter.session import PRECISIONS
from pyclever.adapter.structure import structure_of
from pyclever.arguments import count, flag, one_of, whole_number
from pyclever.backends.select import BACKENDS
from pyclever.batch import Batch
from pyclever.engines.select import ENGINES
from pyclever.fit.result import FEWEST_MAXIMA
from pyclever.scoring.classifier import classifier_scores
from pyclever.scoring.estimation import ScoreOptions
from pyclever.scoring.radius import parse_radii
from pyclever.scoring.result import CleverResult
from pyclever.scoring.shield import shield_scores
from pyclever.scoring.stopping import parse_tolerance
from pyclever.threat.norms import parse_norm
from pyclever.threat.targets import parse_target


def clever(
    model: Callable[[Tensor], Any],
    x: Any,
    *,
    norm: float | str = 2,
    radius: Any = None,
    target: Any = None,
    batches: int = 50,
    samples: int = 64,
    tolerance: float | None = None,
    bounds: Any = (0.0, 1.0),
    mask: Any = None,
    scale: Any = None,
    model_args: Sequence[Any] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
    screen: bool = True,
    anchor: bool = True,
    order: int = 1,
    transform: Callable[[Tensor], Any] | None = None,
    output: int | str = "auto",
    output_kind: str = "auto",
    backend: str = "auto",
    engine: str = "auto",
    chunk: int | None = None,
    precision: str = "auto",
    progress: bool | Callable[[float], object] = False,
) -> CleverResult:
    """Estimate, for each input, the distance to the nearest point that the model classifies differently.

    The score against a rival class is ``min(margin / L, radius)``. The margin is the predicted class's logit less the
    rival's. L estimates the largest dual norm of the margin's gradient in the ball: the right endpoint of a reverse
    Weibull distribution, fitted to the maxima of `batches` batches of `samples` uniform points (Weng et al. 2018,
    arXiv 1801.10578). It is an estimate, never a certificate.

    Args:
        model: An nn.Module or a differentiable function from a batch to logits. A module is scored in eval mode, on
            its own device, and left as it was found. A MultiShield gives the distance to an accepted error.
        x: A floating-point tensor or array of shape (N, ...), or a pandas DataFrame.
        norm: 1, 2 or inf; also "l1", "l2", "inf", "Linf".
        radius: Of the ball, such as 2 or "8/255", or one for each input. "auto" and None find one for each input:
            about 4 times its score, and 16 times in L1.
        target: None for the least score over all rivals; a class; a class for each input; "top2", "least_likely" or
            "random".
        batches: The number of maxima to fit. At least 5; below 20, a CleverWarning.
        samples: Points in a batch; with `tolerance`, the most.
        tolerance: A share such as 0.05. Sampling of an input stops once the remaining points are unlikely to lower its
            score by more than that, and the result's `points` says where. None always takes the full budget.
        bounds: (lower, upper), numbers or tensors that broadcast to x, or None. Points are clipped to them.
        mask: Booleans that broadcast to x, True where an element may change. A frozen element takes no share of the
            ball or of the norm. With a DataFrame, also a list of the columns that may change.
        scale: Positive numbers that broadcast to one input: each element's unit. A distance is the norm of the
            perturbation divided by them. With a DataFrame, also a dict or a Series by column.
        model_args, model_kwargs: Further arguments of the model, such as an attention mask. A tensor among them has a
            row for each input, which follows that input.
        seed: From 0 to 2**64 - 1. It gives the same perturbations for every input, model and backend.
        screen: When untargeted, give the full budget only to the rivals that can plausibly be the nearest. Their
            scores are those of screen=False; rarely, the nearest is missed.
        anchor: Keep L at or above the gradient norm at the input itself. False gives the paper's definition.
        order: 2 gives the second-order score (arXiv 1810.08640), for L2 and a twice-differentiable model:
            ``min(2 margin / (b + sqrt(b^2 + 2 a margin)), radius)``, where b is the gradient norm at the input and a
            estimates the largest spectral norm of the Hessian in the ball. It scores every rival.
        transform: A step without gradients before the model, such as JPEG, from a batch to one of the same shape. The
            prediction, the margin and the gradients are taken after it.
        output: Which of several results holds the classes: a place in a tuple, a key or an attribute.
        output_kind: "logits", or "probabilities", whose logarithm is then taken; a single one is that of class 1.
            "auto" reads what is certain, and warns of the rest. "labels" is for the attacks without gradients, and
            "multi_label" takes K logits, each a label that is on above 0. The rivals are then the labels, any flip
            of one is a change, and the predicted class is K, which stands for the input's own labels.
        backend: "auto", "native", "triton" or "reference".
        engine: How gradients are computed. "auto" takes a faster, private rewrite of the model if it matches the
            original on a probe and, on a GPU, wins a timed trial. "plain" runs the model as it is. The others are
            "lanes", "folded", "stacked", "tensor_core", "compiled", "cuda_graph" and "fused_dense"; one that was named
            and cannot run is an error.
        chunk: The most points in one forward pass. It bounds the memory, and changes results by rounding alone. None
            chooses it: on a GPU by the free memory, and for a long run by measuring.
        precision: "auto" is float64 for a float64 model and otherwise float32, on a copy of a half-precision model.
            In a long run on a GPU it takes float16 or TF32 if their error on this model is far below that between two
            seeds, and ``settings["precision"]`` says so. The others are "float64", "float32", "tf32", "float16" and
            "bfloat16", which on a CPU rounds only each point's difference from its input.
        progress: True for a progress bar on standard error, or a function that is told after each chunk how many
            inputs' worth of work it was. These amounts add up to N.

    Returns:
        A CleverResult. An input that cannot be scored has NaN and a status that says why.

    Raises:
        ValueError, TypeError: For a bad argument, or a model that cannot be measured.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1)  # The boundary is 3 a + 4 b = 1.
        >>> _ = model.load_state_dict({"weight": torch.tensor([[3.0, 4.0]]), "bias": torch.tensor([-1.0])})
        >>> clever(model, torch.tensor([[0.5, 0.5]]), norm=2, radius=1.0, seed=0).score
        tensor([0.5000])
    """
    batch = Batch.parse(x, bounds, mask, scale, model_args, model_kwargs)
    options = ScoreOptions(
        norm=parse_norm(norm),
        radius=parse_radii(radius, len(batch)),
        target=parse_target(target, len(batch)),
        batches=count("batches", batches, least=FEWEST_MAXIMA),
        samples=count("samples", samples),
        tolerance=parse_tolerance(tolerance),
        seed=whole_number("seed", seed, least=0, most=2**64 - 1),
        screen=flag("screen", screen) and target is None,
        anchor=flag("anchor", anchor),
        order=whole_number("order", order, least=1, most=2),
        engine=one_of("engine", engine, ("auto", *ENGINES)),
        precision=one_of("precision", precision, PRECISIONS),
        transform=transform,
        output=Output.parse(output, output_kind),
        backend=one_of("backend", backend, ("auto", *BACKENDS)),
        chunk=None if chunk is None else whole_number("chunk", chunk, least=1),
    )
    if options.order == 2:
        _require_second_order(options)
    if (structure := structure_of(model)).rejection is None:
        return classifier_scores(model, batch, options, progress)
    require_plain_output(options.output)
    return shield_scores(structure.classifier, structure.rejection, batch, options, progress)


def _require_second_order(options: ScoreOptions) -> None:
    if options.norm != 2:
        raise ValueError("order=2 is defined for L2 alone: pass norm=2, or use order=1")
    if options.transform is not None:
        raise ValueError("order=2 needs a twice-differentiable model, and a transform has no derivatives: use order=1")
    if options.tolerance is not None:
        raise ValueError("tolerance is defined for first-order scores: leave it out, or pass order=1")
    if options.engine not in ("auto", "plain"):
        raise ValueError(
            f"engine={options.engine!r} has no second derivatives. With order=2, leave engine out or pass "
            "engine='plain'."
        )
