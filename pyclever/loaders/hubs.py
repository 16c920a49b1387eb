"""Classifiers from timm and torchvision, each with the preprocessing of its configuration."""

from importlib import import_module
from pathlib import Path
from typing import Any

from pyclever.adapter.video import VideoModel
from pyclever.errors import first_line
from pyclever.extras import optional_module
from pyclever.loaders.labels import imagenet_synsets
from pyclever.loaders.loaded import LoadedModel, Normalised, described
from pyclever.loaders.weights import load_weights, read_weights

_CLIPS = {"mvit": (16, 7.5), "swin3d": (32, 15), "s3d": (128, 15)}  # Frames, and their rate, by the weights' notes.


def from_timm(name: str, weights: Path | None) -> LoadedModel:
    timm = optional_module("timm", extra="timm", purpose="a timm: model")
    state = read_weights(weights) if weights else None
    try:
        model = timm.create_model(name, pretrained=state is None)
        head = model.pretrained_cfg.get("classifier")
        rows = [len(value) for key, value in (state or {}).items() if f".{key}".endswith(f".{head}.weight")]
        if rows and rows[-1] != model.num_classes:  # It was fine-tuned for other classes.
            model = timm.create_model(name, num_classes=rows[-1])
    except Exception as error:
        raise ValueError(f"timm cannot load {name!r} ({first_line(error)})") from error
    if not model.num_classes:
        raise ValueError(f"timm's {name!r} has no classifier head, so its outputs are features and not logits")
    if weights and state:
        load_weights(model, state, weights)
    config = timm.data.resolve_model_data_config(model)
    steps = timm.data.create_transform(**config).transforms
    geometry = [step for step in steps if not type(step).__name__.endswith(("ToTensor", "Normalize"))]
    height, width = (int(side / min(config["crop_pct"], 1)) for side in config["input_size"][1:])
    subset = timm.data.infer_imagenet_subset(model)
    return LoadedModel(
        Normalised(model, config["mean"], config["std"]).eval(),
        prepare=import_module("torchvision.transforms").Compose(geometry),
        channels=config["input_size"][0],
        synsets=tuple(timm.data.ImageNetInfo(subset).label_names()) if subset else (),
        preprocessing=described(config),
        resize=(height, width) if config["crop_mode"] == "squash" else max(height, width),
        crop=config["input_size"][1:],
    )


def from_torchvision(name: str, weights: Path | None) -> LoadedModel:
    """NAME, or NAME.TAG for other than the default weights."""
    library = optional_module("torchvision", extra="timm", purpose="a torchvision: model")
    name, _, tag = name.partition(".")
    video = name.lower() in library.models.list_models(library.models.video)
    if not video and name.lower() not in library.models.list_models(library.models):
        raise ValueError(f"torchvision has no image or video classifier {name!r}")
    state = read_weights(weights) if weights else {}
    classes = next((len(value) for value in reversed(state.values()) if value.ndim > 1), 1000)
    own: dict[str, Any] = {"num_classes": classes}
    if name.lower() in ("googlenet", "inception_v3"):  # What torchvision sets for its own weights.
        own |= {
            "transform_input": True,
            "init_weights": False,
            "aux_logits": any(key.lower().startswith("aux") for key in state),
        }
    try:
        chosen = library.models.get_model_weights(name)[tag.upper() or "DEFAULT"]
        model = library.models.get_model(name, **(own if weights else {"weights": chosen}))
    except Exception as error:
        raise ValueError(f"torchvision cannot load {name!r} ({first_line(error)}). Offline, pass --weights.") from error
    if weights:
        load_weights(model, state, weights)
    preset, transforms = chosen.transforms(), library.transforms
    resize, crop = tuple(preset.resize_size), (preset.crop_size[0], preset.crop_size[-1])
    geometry: dict[str, Any] = {"resize": resize if len(resize) == 2 else resize[0], "crop": crop}
    preprocessing = described(
        {key: getattr(preset, key) for key in ("resize_size", "crop_size", "interpolation", "mean", "std")}
    )
    if video:
        frames, fps = next((clip for family, clip in _CLIPS.items() if name.lower().startswith(family)), (16, 15))
        network = Normalised(model, preset.mean, preset.std, axes=3)
        return LoadedModel(
            VideoModel(network, frames=frames, fps=fps, antialias=False, **geometry).eval(),
            channels=3,
            class_names=tuple(chosen.meta["categories"]) if classes == 400 or not weights else (),
            preprocessing=preprocessing,
        )
    return LoadedModel(
        Normalised(model, preset.mean, preset.std).eval(),
        prepare=transforms.Compose(
            [transforms.Resize(preset.resize_size, preset.interpolation), transforms.CenterCrop(preset.crop_size[0])]
        ),
        channels=3,
        synsets=imagenet_synsets() if classes == 1000 else (),
        preprocessing=preprocessing,
        **geometry,
    )
