"""PyTorch's float32 precision, in the words of its newer flags, whichever flags it has."""

import torch

_NEWER = torch.__version__ >= "2.9"


def matmul_precision(backend):
    if _NEWER:
        return getattr(torch.backends, backend).matmul.fp32_precision
    return "ieee" if torch.get_float32_matmul_precision() == "highest" else "tf32"


def convolution_precision():
    if _NEWER:
        return torch.backends.cudnn.conv.fp32_precision
    return "tf32" if torch.backends.cudnn.allow_tf32 else "ieee"
