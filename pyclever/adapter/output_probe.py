"""What a model's result means, where the user has not said: read rightly if that is certain, and doubted if not."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyclever.adapter.outputs import Output, as_rows, candidates, find_logits, has_rows, select
from pyclever.errors import warn

# Autograd's names for what keeps a value's meaning, for what gives probabilities, and for layers with weights.
_NEUTRAL = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Index", "Unbind", "Split", "Cat"),
    *("Clone", "ToCopy", "Alias", "Mean", "Clamp", "Transpose", "Permute"),
)
_SQUASHING, _LOGARITHMIC = ("Sigmoid", "Softmax", "Hardsigmoid"), ("LogSigmoid", "LogSoftmax")
_BOUNDING = (*_SQUASHING, "ExpBackward", "Tanh", "Erf", "Hardtanh", "torch::jit")
_WEIGHTED = ("Addmm", "Mm", "Mv", "Addmv", "Bmm", "Linear", "Convolution")
_FEWEST_CLASSES = 1024

_SATURATES = "A saturated softmax or sigmoid hides gradients, so a model that returns logits is safer."


def settled(asked: Output, result: Any, rows: int, more: Callable[[], Tensor]) -> tuple[Output, bool, list[str]]:
    """The reading, whether it leaves probabilities as they are, and the reasons to doubt it.

    `result` carries its autograd graph if the model has one. `more` gives the chosen entry at further inputs.
    """
    doubts = _doubts_of_the_entry(result, rows) if asked.key == "auto" else []
    if asked.key == "auto" and getattr(result, "_fields", None) == ("logits", "rejected"):
        doubts.append(
            "The model wraps a shield, whose rejections are then ignored. Pass the shield itself as the model."
        )
    found = as_rows(select(result, asked.key), rows)
    single, source = found.shape[1] == 1, _source(found)
    if asked.kind == "labels" or (asked.kind == "auto" and single and not found.is_floating_point()):
        return replace(asked, kind="labels", classes=max(_FEWEST_CLASSES, 2 * int(more().max()))), False, doubts
    if asked.kind == "probabilities" and not _in_unit_range(values := more()):
        raise ValueError(
            f"output_kind='probabilities', but the model's outputs run from {values.min():g} to {values.max():g}"
        )
    if asked.kind == "multi_label" and (not source or _may_squash(found.grad_fn)) and _in_unit_range(more()):
        raise ValueError(
            "output_kind='multi_label' needs logits, where a value above 0 means that the label is present, but the "
            "model's outputs all lie in [0, 1]. Remove its final sigmoid."
        )
    if asked.kind != "auto":
        return asked, False, doubts
    logits = replace(asked, kind="logits")
    if not single:
        return logits, _looks_like_probabilities(found, source), doubts

    if source.startswith(_SQUASHING) and _in_unit_range(found):
        reading = (
            "The model's single output is read as the probability of class 1, because it comes from a sigmoid or a "
            "softmax."
        )
        doubt = (
            f"{reading} {_SATURATES} To keep the probability and silence this warning, pass "
            "output_kind='probabilities'."
        )
        return replace(asked, kind="probabilities"), False, [*doubts, doubt]
    if source.startswith(_LOGARITHMIC):
        raise ValueError(
            "the model's single output is the logarithm of a probability. It is never above 0, so read as a logit it "
            "would never predict class 1. Remove the model's last step, so that it returns the logit."
        )
    if not source or _may_squash(found.grad_fn):
        values, reading = more(), "It is read as a logit, where a value above 0 means class 1"
        if not source and (values == values.round()).all() and values.min() >= 0:
            doubts.append(
                f"The model's single output is always a whole number. {reading}. Pass output_kind='labels' if it is a "
                "class index, or 'logits' to confirm this reading."
            )
        elif _in_unit_range(values):
            doubts.append(
                f"The model's single output always lies in [0, 1], like that of a sigmoid. {reading}, so every input "
                "may get class 1. Pass output_kind='probabilities' if it is a probability, or 'logits' to confirm "
                "this reading."
            )
    return logits, False, doubts


def class_scores(model: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """The logits (rows, classes) of a model inside another, which no probe has seen and no argument describes."""
    found = find_logits(model(x.clone()), len(x))  # A copy, in case it normalises in place.
    if found.shape[1] > 1 or not _in_unit_range(found):
        return Output(kind="logits").scores(found, x)
    with torch.inference_mode(False), torch.enable_grad():
        traced = with_a_graph(model, x.detach().clone())
        squashed = traced is not None and _source(find_logits(traced, len(x))).startswith(_SQUASHING)
    return Output(kind="probabilities" if squashed else "logits").scores(found, x)


def with_a_graph(model: Callable[[Tensor], Any], x: Tensor) -> Any:
    """The model's result for an input that requires gradients, or None if it cannot take one."""
    try:
        return model(x.detach().requires_grad_().clone())
    except RuntimeError:  # It leaves PyTorch. Any other fault shows again without gradients.
        return None


def inner_logits(result: Any, batch: Tensor) -> Tensor:
    """As find_logits, for a network whose result a wrapper hides from the probe. Passes with a graph are checked."""
    if batch.requires_grad:
        for doubt in _doubts_of_the_entry(result, len(batch), "wrap the network so that it returns its result {}"):
            warn(doubt)
    return find_logits(result, len(batch))


def _doubts_of_the_entry(result: Any, rows: int, remedy: str = "pass output={}") -> list[str]:
    if isinstance(result, Tensor) or len(entries := candidates(result)) < 2:
        return []
    (place, first), *others = entries.items()
    if not has_rows(first, rows):
        return []
    rivals = []
    for key, other in others:
        if not has_rows(other, rows) or _path(first, other) is not None:  # The first is computed from it.
            continue
        if weighted := _path(other, first):
            raise ValueError(
                f"the model's result {key} is computed from its result {place} by a further layer, so result {place} "
                f"seems to hold features: {remedy.format(key)}. If result {place} does hold the logits, select "
                f"{place} in the same way."
            )
        # Probabilities or a predicted class beside the logits change nothing.
        scores = [select(one, "auto").is_floating_point() for one in (first, other)]
        if weighted is None and scores != [True, False]:
            rivals.append(key)
    if not rivals:
        return []
    return [
        f"The model has several results that could be its logits, at the places {[place, *rivals]}. The first is "
        f"used. To confirm that choice, {remedy.format(place)}, or select another result in the same way."
    ]


def _path(later: Any, earlier: Any) -> bool | None:
    """None if one result is not computed from the other, and otherwise whether a layer with weights lies between."""
    goal, seen = getattr(earlier, "grad_fn", None), set()
    waiting = [(getattr(later, "grad_fn", None), False)] if goal is not None else []
    while waiting:
        node, weighted = waiting.pop()
        if node is goal:
            return weighted
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [(one, weighted or node.name().startswith(_WEIGHTED)) for one, _ in node.next_functions]
    return None


def _source(found: Tensor) -> str:
    """The name of the last step that computed something, or "" if there is no graph."""
    node: Any = found.grad_fn
    while node is not None and node.name().startswith(_NEUTRAL):
        node = node.next_functions[0][0]
    return "" if node is None else node.name()


def _may_squash(node: Any, depth: int = 6) -> bool:
    """Whether the steps after the last layer with weights hold what a sigmoid is written with."""
    if node is None or depth == 0 or node.name().startswith(_WEIGHTED):
        return False
    earlier = (one for one, _ in node.next_functions)
    return node.name().startswith(_BOUNDING) or any(_may_squash(one, depth - 1) for one in earlier)


def _in_unit_range(values: Tensor) -> bool:
    return not bool(((values < 0) | (values > 1)).any())


def _looks_like_probabilities(found: Tensor, source: str) -> bool:
    """A logit can lie in [0, 1] by chance, so outputs that need not sum to 1 count only if a sigmoid made them."""
    if not found.is_floating_point() or not _in_unit_range(found):
        return False
    tolerance = max(1e-5, 2 * torch.finfo(found.dtype).eps)
    return source.startswith("Sigmoid") or bool(((found.detach().cpu().double().sum(1) - 1).abs() < tolerance).all())
