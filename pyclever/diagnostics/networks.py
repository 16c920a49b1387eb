"""Ten-class networks of well-known shapes, with random weights."""

from collections.abc import Callable

from torch import Tensor, nn

DIGIT, PHOTOGRAPH = (1, 28, 28), (3, 32, 32)
SHAPES = {
    **dict.fromkeys(("MLP", "convsmall", "cnn7"), DIGIT),
    **dict.fromkeys(("resnet4b", "ResNet-20", "transformer"), PHOTOGRAPH),
}


class _Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


class _Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True) for _ in range(2))
        self.layers = nn.Sequential(*layers)

    def forward(self, patches: Tensor) -> Tensor:
        return self.layers(patches.flatten(2).transpose(1, 2)).mean(1)


def untrained(name: str) -> nn.Module:
    """For inputs of SHAPES[name]. Its weights come from PyTorch's global generator."""
    layers, features = _body(name)
    return nn.Sequential(*layers, nn.Linear(features, 10))


def _rectified(*layers: nn.Module) -> list[nn.Module]:
    return [part for layer in layers for part in (layer, nn.ReLU())]


def _block(before: int, width: int, stride: int, norm: Callable[[int], nn.Module]) -> nn.Module:
    first, second = nn.Conv2d(before, width, 3, stride, 1), nn.Conv2d(width, width, 3, 1, 1)
    shortcut = nn.Conv2d(before, width, 1, stride) if stride > 1 else nn.Identity()
    return _Residual(nn.Sequential(first, norm(width), nn.ReLU(), second, norm(width)), shortcut)


def _body(name: str) -> tuple[list[nn.Module], int]:
    """The layers up to the last, and the number of features that they give."""
    if name == "MLP":
        return [nn.Flatten(), *_rectified(nn.Linear(784, 256), nn.Linear(256, 256))], 256
    if name == "convsmall":
        features = _rectified(nn.Conv2d(1, 16, 4, 2), nn.Conv2d(16, 32, 4, 2))
        return [*features, nn.Flatten(), *_rectified(nn.Linear(800, 100))], 100
    if name == "cnn7":
        stages = [
            [*_rectified(nn.Conv2d(a, b, 3), nn.Conv2d(b, b, 3)), nn.MaxPool2d(2)] for a, b in ((1, 32), (32, 64))
        ]
        return [*stages[0], *stages[1], nn.Flatten(), *_rectified(nn.Linear(1024, 200), nn.Linear(200, 200))], 200
    if name == "resnet4b":
        blocks = [_block(before, 32, stride, nn.Identity) for before, stride in ((16, 2), (32, 1), (32, 2), (32, 1))]
        return [*_rectified(nn.Conv2d(3, 16, 3, 2, 1)), *blocks, nn.Flatten(), *_rectified(nn.Linear(512, 100))], 100
    if name == "transformer":
        return [nn.Conv2d(3, 64, 8, 8), _Encoder(64)], 64
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = [_block(widths[i], widths[i + 1], widths[i + 1] // widths[i], nn.BatchNorm2d) for i in range(9)]
    stem = nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU()
    return [*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()], 64
