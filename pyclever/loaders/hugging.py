"""Hugging Face's classifiers of images and of videos, and its image-text models."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pyclever.adapter.video import Size, VideoModel
from pyclever.errors import first_line
from pyclever.extras import optional_module
from pyclever.loaders.labels import imagenet_synsets
from pyclever.loaders.loaded import LoadedModel, Normalised, described
from pyclever.loaders.weights import load_weights, read_weights
from pyclever.loaders.zero_shot import Names, zero_shot

# The configurations give no stride. These are the papers' for Kinetics, by the frames in a clip or (0) for any.
_STRIDES = {"videomae": {0: 4}, "timesformer": {8: 32, 16: 16, 0: 4}, "vivit": {0: 2}}


def from_hugging_face(name: str, weights: Path | None, names: Callable[[], Names] | None) -> LoadedModel:
    library = optional_module("transformers", extra="hf", purpose="an hf: model")
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        classifies = any(kind.endswith("Classification") for kind in config.architectures or ())
        if not (two_towers := config.model_type in ("clip", "siglip") and not classifies):
            video = config.model_type in _STRIDES
            kind = library.AutoModelForVideoClassification if video else library.AutoModelForImageClassification
            model, loading = kind.from_pretrained(
                name, trust_remote_code=False, dtype="float32", output_loading_info=True
            )
            processor = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(f"transformers cannot load the classifier {name!r} ({first_line(error)})") from error
    if two_towers:
        return zero_shot(f"hf:{name}", weights, names)
    if weights:
        load_weights(model, read_weights(weights), weights)
    elif missing := sorted(key for key in loading["missing_keys"] if not key.endswith("num_batches_tracked")):
        raise ValueError(f"{name} is no trained classifier: it lacks {missing[0]}, which would be random")

    def prepare(image: Any, **options: Any) -> np.ndarray:
        options = options or {"do_rescale": False, "do_normalize": False, **({"offset": False} if vivit else {})}
        pixels = processor([image], return_tensors="pt", **options)["pixel_values"]
        return pixels.reshape(pixels.shape[-3:]).permute(1, 2, 0).float().numpy()

    channels, settings, vivit = getattr(config, "num_channels", 3), processor.to_dict(), config.model_type == "vivit"
    mean, std, crop = _measured(
        prepare, channels, name, {"do_resize": True} if video else {"do_convert_rgb": channels > 1}
    )
    labels = tuple(config.id2label[i] for i in range(config.num_labels))
    imagenet = len(labels) == 1000 and labels[0].startswith("tench")
    geometry = {key: value for key, value in settings.items() if key in ("size", "crop_size", "crop_pct", "resample")}
    network, resize = Normalised(model, mean, std).eval(), _resize(settings, crop)
    if video:
        strides, frames = _STRIDES[config.model_type], config.num_frames
        clip = VideoModel(
            network, layout="TCHW", frames=frames, stride=strides.get(frames, strides[0]), resize=resize, crop=crop
        )
    return LoadedModel(
        clip if video else network,
        prepare=prepare,
        channels=channels,
        synsets=imagenet_synsets() if imagenet else (),
        class_names=() if imagenet or labels[0] == "LABEL_0" else labels,
        preprocessing=described({**geometry, "mean": mean, "std": std}),
        resize=resize,
        crop=crop,
    )


def _measured(
    prepare: Callable[..., np.ndarray], channels: int, name: str, options: dict[str, Any]
) -> tuple[list[float], list[float], Size]:
    """Processors normalise in many ways, so the map is measured on two flat images, and checked on a third."""
    flat = [
        Image.new("L" if channels == 1 else "RGB", (256, 256), one[:channels])
        for one in ((0, 0, 0), (255,) * 3, (51, 102, 204))
    ]
    black, white, tinted = (prepare(image, **options).astype(float).mean((0, 1)) for image in flat)
    std, plain = 1 / (white - black), prepare(flat[2])
    if not (
        np.allclose((tinted - black) * std, [0.2, 0.4, 0.8][:channels], atol=1e-3)
        and np.allclose(plain.mean((0, 1)), [51, 102, 204][:channels], atol=0.5)
    ):
        raise ValueError(
            f"the preprocessing of {name} is not a scaling of each channel: wrap the model in file.py:function"
        )
    return (-black * std).round(6).tolist(), std.round(6).tolist(), (plain.shape[0], plain.shape[1])


def _resize(settings: dict[str, Any], crop: Size) -> int | Size | None:
    size = settings.get("size") or {}
    if size.get("shortest_edge"):
        return max(int(size["shortest_edge"] / (settings.get("crop_pct") or 1)), *crop)
    return (max(size["height"], crop[0]), max(size["width"], crop[1])) if size.get("height") else None
