"""Small video files whose frames tell their own number."""

import av
import numpy as np


def numbered(count, height=16, width=24):
    """Red counts the frames, green the rows and blue the columns."""
    frames = np.stack(np.meshgrid(np.arange(count), 4 * np.arange(height), 4 * np.arange(width), indexing="ij"), -1)
    return frames.astype(np.uint8)


def write(path, frames, *, fps=30):
    """Without loss."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as movie:
        codec, pixels = ("libx264rgb", "rgb24") if path.suffix in (".mp4", ".mov") else ("ffv1", "bgr0")
        stream = movie.add_stream(codec, rate=fps, options={"qp": "0"})
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pixels
        for frame in frames:
            movie.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        movie.mux(stream.encode())
    return path
