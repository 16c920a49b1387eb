"""From a Pillow image or an image file to pixels in [0, 1]."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from pyclever.errors import first_line, warn
from pyclever.loaders.loaded import LoadedModel

GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
MOST_PIXELS, _MOST_BYTES, MOST_OBLONG = 150_000_000, 2**30, 100
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")  # Pillow would run Ghostscript on a renamed EPS file.
_DARK = 2**14  # Data of up to 14 bits stay below it.
_TOO_DARK = (
    "Images of 16 or 32 bits are read with 65,535 as white, but some stay below a quarter of that, so the model sees "
    "them dark or black. If they hold 8-, 10-, 12- or 14-bit data, scale them to 8 or 16 bits, or save them as floats "
    "in [0, 1] in an .npz file."
)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Only the header has been read when the limits are checked."""
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"the image {path} is missing, is not a regular file, or is over 1 GB")
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(
                    f"the image {path} has {image.width} x {image.height} pixels, over the limit of {MOST_PIXELS:,}"
                )
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path} ({first_line(error)})") from error


def pixels_of(stored: Any, mode: str, model: LoadedModel) -> Tensor:
    """(channels, height, width), upright, and resized and cropped if the model says how. `mode` is "L" or "RGB"."""
    if model.prepare and max(stored.size) > MOST_OBLONG * min(stored.size):  # Scaling its short side up has no limit.
        raise ValueError(
            f"the image is {stored.width} x {stored.height} pixels, and one side may not be over {MOST_OBLONG} times "
            "the other"
        )
    # Pillow keeps the high byte of 16-bit colour, and tells of it only until the image is decoded.
    deep_colour = any(re.search(";16[BLN]", str(tile[3])) for tile in getattr(stored, "tile", None) or ())
    image: Any = ImageOps.exif_transpose(stored)
    if image.mode == "F":
        raise ValueError("the image holds floating-point pixels of unknown range: save the data as .npz")
    if image.mode.startswith("I"):
        image = _eight_bit(np.asarray(image))
    elif deep_colour and np.asarray(image.convert("RGB")).max() < _DARK >> 8:
        warn(_TOO_DARK)
    image = (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
    array = np.atleast_3d(np.array(model.prepare(image) if model.prepare else image))
    return torch.from_numpy(
        array.transpose(2, 0, 1) / np.float32(255)
    )  # In NumPy: PyTorch would start a pool a thread.


def _eight_bit(values: np.ndarray) -> Image.Image:
    """Pillow's own conversion would clip 16 bits at 255."""
    least, most = int(values.min()), int(values.max())
    if least < 0 or most >= 2**16:
        raise ValueError(
            f"the image holds values from {least:,} to {most:,}, which do not fit 16 unsigned bits, so their scale is "
            "unknown: save the data as floats in an .npz file"
        )
    if 0 < most < _DARK:
        warn(_TOO_DARK)
    return Image.fromarray((values / 257).round().astype(np.uint8))
