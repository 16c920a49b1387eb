"""Netflix's VMAF with its default model, from the FFmpeg inside PyAV or from the one on the path."""

import gc
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

LEAST_SIDE = 64  # libvmaf's four scales read out of bounds in tiny frames.
_LOG = "vmaf.json"

Route = Callable[[np.ndarray, np.ndarray, Path], None]  # From the clean and the changed frames to a log in a folder.


def is_installed() -> bool:
    return _route() is not None


def vmaf(a: Tensor, b: Tensor) -> Tensor:
    """Of b against the reference a, each (inputs, frames, 1 or 3, height, width), in 8 bits. The mean over frames."""
    route, scores = _route(), []
    assert route is not None
    for pair in zip(a, b, strict=True):
        clean, changed = (
            (255 * one).round().byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous().cpu().numpy()
            for one in pair
        )
        with tempfile.TemporaryDirectory() as folder:
            route(clean, changed, Path(folder))
            scores.append(json.loads(Path(folder, _LOG).read_text())["pooled_metrics"]["vmaf"]["mean"])
    return torch.tensor(scores, device="cpu")


@cache
def _route() -> Route | None:
    with suppress(ImportError):
        import av.filter

        if "libvmaf" in av.filter.filters_available:
            return _through_pyav
    return _through_program if shutil.which("ffmpeg") and _program_has_it() else None


def _program_has_it() -> bool:
    return " libvmaf " in subprocess.run(["ffmpeg", "-hide_banner", "-filters"], capture_output=True, text=True).stdout


def _through_pyav(clean: np.ndarray, changed: np.ndarray, folder: Path) -> None:
    import av

    graph, tick, (height, width) = av.filter.Graph(), Fraction(1, 25), clean.shape[1:3]
    meter, sink = graph.add("libvmaf", log_path=str(folder / _LOG), log_fmt="json"), graph.add("buffersink")
    sources = [graph.add_buffer(width=width, height=height, format="yuv444p", time_base=tick) for _ in range(2)]
    for place, source in enumerate(sources):
        source.link_to(meter, 0, place)
    meter.link_to(sink)
    graph.configure()
    for source, frames in zip(sources, (changed, clean), strict=True):
        for moment, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(format="yuv444p")
            frame.pts, frame.time_base = moment, tick
            source.push(frame)
        source.push(None)
    with suppress(av.EOFError):
        while True:
            sink.pull()
    del graph, meter, sink, sources, source
    if not (folder / _LOG).exists():  # The filter writes its log when it is freed, and the graph holds cycles.
        gc.collect()


def _through_program(clean: np.ndarray, changed: np.ndarray, folder: Path) -> None:
    command = ["ffmpeg", "-nostdin", "-loglevel", "error"]
    for name, frames in (("changed.rgb", changed), ("clean.rgb", clean)):
        frames.tofile(folder / name)
        command += ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{clean.shape[2]}x{clean.shape[1]}", "-i", name]
    graph = f"[0]format=yuv444p[a];[1]format=yuv444p[b];[a][b]libvmaf=log_path={_LOG}:log_fmt=json"
    finished = subprocess.run(
        [*command, "-lavfi", graph, "-f", "null", "-"], cwd=folder, capture_output=True, text=True
    )
    if finished.returncode:
        raise OSError(f"ffmpeg failed: {finished.stderr.strip()}")
