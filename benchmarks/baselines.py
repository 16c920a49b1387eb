"""What users would run without pyclever."""

import math
import time

import torch


def torch_sampler(center, count, norm, radius):
    size = center.numel()
    if norm == math.inf:
        return torch.rand(count, size).mul_(2 * radius).add_(center - radius).clamp_(0, 1)
    if norm == 2:
        points = torch.randn(count, size)
    else:
        points = torch.empty(count, size).exponential_().copysign_(torch.rand(count, size).sub_(0.5))
    scale = radius * torch.rand(count, 1) ** (1 / size) / torch.linalg.vector_norm(points, norm, dim=1, keepdim=True)
    return points.mul_(scale).add_(center).clamp_(0, 1)


def art(model, single, *, batches, points, radius, pool_factor=10, classes=None):
    """ART's L2 score: untargeted, or against each of `classes`.

    ART differentiates pool_factor * batch_size points a class, and resamples its maxima from those.
    """
    from art.estimators.classification import PyTorchClassifier
    from art.metrics import clever_t, clever_u

    count = model(single[None]).shape[1]
    classifier = PyTorchClassifier(
        model, torch.nn.CrossEntropyLoss(), single.shape, count, clip_values=(0, 1), device_type="cpu"
    )
    options = {"nb_batches": batches, "batch_size": points // pool_factor, "radius": radius, "norm": 2}
    if classes is None:
        return clever_u(classifier, single.numpy(), pool_factor=pool_factor, verbose=False, **options)
    return [clever_t(classifier, single.numpy(), rival, pool_factor=pool_factor, **options) for rival in classes]


def fastest(candidates, run, rounds=1):
    """The candidate for which run(candidate) is quickest."""

    def seconds(candidate):
        began = time.perf_counter()
        run(candidate)
        return time.perf_counter() - began

    return min(candidates, key=lambda candidate: min(seconds(candidate) for _ in range(rounds)))
