"""From the names of classes, in folders or in a column, to the model's indices."""

import unicodedata
from collections.abc import Sequence

from pyclever.extras import optional_module
from pyclever.loaders.loaded import LoadedModel
from pyclever.shield.prompts import SYNSET


class UnmatchedNamesError(ValueError):
    """The data's classes are not the model's."""


def imagenet_synsets() -> tuple[str, ...]:
    return tuple(
        optional_module("timm.data", extra="timm", purpose="ImageNet's class ids").ImageNetInfo().label_names()
    )


def are_synsets(names: Sequence[str]) -> bool:
    return all(SYNSET.match(name) for name in names)


def class_indices(names: Sequence[str], model: LoadedModel, classes: int | None) -> tuple[dict[str, int], str]:
    """Each name's index, and the rule that gave them. `classes` is the model's number of logits, if it is known."""
    if model.class_names and classes not in (None, len(model.class_names)):
        raise ValueError(f"there are {len(model.class_names)} class names for the model's {classes} classes")
    known = {_plain(name): i for i, name in enumerate(model.class_names)}
    if len(known) == len(model.class_names) and all(_plain(name) in known for name in names):
        return {name: known[_plain(name)] for name in names}, "labels from the model's class names"
    if are_synsets(names) and (model.synsets or classes == 1000):
        known = {synset: i for i, synset in enumerate(model.synsets or imagenet_synsets())}
        if unknown := [name for name in names if name[:9] not in known]:
            raise ValueError(f"the class {unknown[0]} is not one of the model's ImageNet classes")
        return {name: known[name[:9]] for name in names}, "labels from ImageNet ids"
    if all(name.isdecimal() for name in names):
        return {name: int(name) for name in names}, "labels as numbered"
    if 2 * sum(name.isdecimal() for name in names) > len(names):
        odd = next(name for name in names if not name.isdecimal())
        raise ValueError(f"most classes are numbers, but {odd!r} is none: remove it, or pass --class-names")
    if model.class_names:
        stranger = next((name for name in names if _plain(name) not in known), names[0])
        raise UnmatchedNamesError(
            f"the class {stranger!r} is not one of the model's class names, or those repeat: use numbers"
        )
    if classes not in (None, len(names)):
        raise UnmatchedNamesError(
            f"the data name {len(names)} classes and the model has {classes}, so their indices are unknown. Pass "
            "--class-names with the model's classes in order, or name the classes by their numbers."
        )
    return {name: i for i, name in enumerate(sorted(names))}, "labels in alphabetical order"


def in_order(indices: dict[str, int]) -> tuple[str, ...]:
    """The names by index, if they leave none out."""
    whole = sorted(indices.values()) == list(range(len(indices)))
    return tuple(sorted(indices, key=indices.__getitem__)) if whole else ()


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("_", " ").strip().casefold()
