import inspect
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from torch import nn

from pyclever.compat import art as ours
from toys import NORMS, distances, linear

# ART's first import writes its configuration file, and fails if another test process writes it at the same time.
with FileLock(Path(tempfile.gettempdir(), "pyclever-art-import.lock")):
    theirs = pytest.importorskip("art.metrics")
X = np.random.default_rng(0).random((3, 2, 2), np.float32)


def wrapped(model, **options):
    from art.estimators.classification import PyTorchClassifier

    return PyTorchClassifier(model, nn.CrossEntropyLoss(), X.shape, 4, device_type="cpu", **options)


@pytest.mark.parametrize("name", ours.__all__)
def test_the_signatures_are_arts(name):
    a, b = (
        [(p.name, p.default, p.kind) for p in inspect.signature(getattr(home, name)).parameters.values()]
        for home in (ours, theirs)
    )
    assert a == b


@pytest.mark.parametrize("norm", NORMS)
def test_scores_follow_the_classifiers_preprocessing(norm):
    model, mean, std = linear(), np.float32([0.1, 0.5, 0.9]), np.float32([0.5, 0.5, 0.5])
    classifier = wrapped(model, clip_values=(0, 1), preprocessing=(mean, std))
    exact = 0.5 * distances(model, torch.from_numpy((X - mean[:, None, None]) / 0.5)[None], norm)[0]
    score = ours.clever_u(classifier, X, 20, 2, 9.0, norm, verbose=False)
    assert score == pytest.approx(exact.min().item(), rel=1e-4)
    assert score == pytest.approx(theirs.clever_u(classifier, X, 20, 2, 9.0, norm, verbose=False), rel=0.01)
    assert ours.clever_t(classifier, X, int(exact.argmin()), 20, 2, 9.0, norm) == pytest.approx(score)


@pytest.mark.parametrize("options", [{}, {"target_sort": True}, {"target": np.int64(2)}, {"target": [3, 0, 1, 2, 3]}])
def test_return_shapes_are_arts(options):
    classifier = wrapped(linear())
    a, b = (home.clever(classifier, X, 20, 2, 9.0, 2, verbose=False, **options) for home in (ours, theirs))
    assert (a.shape, a.dtype == object) == (b.shape, b.dtype == object)
    np.testing.assert_allclose(a.astype(float), b.astype(float), rtol=0.01)


def test_a_numpy_defence_and_a_nonlinear_network():
    from art.defences.preprocessor import FeatureSqueezing

    class Squeezing(FeatureSqueezing):
        def __call__(self, x, y=None):  # With NumPy 2 it returns float64, on which ART's own classifier fails.
            return super().__call__(x)[0].astype(np.float32), y

    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 4))
    classifier = wrapped(model, clip_values=(0, 1), preprocessing_defences=Squeezing((0, 1), 2))
    np.random.seed(0)
    a, b = (home.clever_u(classifier, X, 50, 20, 2.0, 2, verbose=False) for home in (ours, theirs))
    assert a == pytest.approx(b, rel=0.1)


@pytest.mark.parametrize("changes", [{"target_class": None}, {"target_class": 9}, {"pool_factor": 0}, {"norm": 3}])
def test_errors_are_arts(changes):
    classifier = wrapped(linear())
    predicted = int(classifier.predict(X[None]).argmax())
    options = {
        "target_class": (predicted + 1) % 4,
        "nb_batches": 20,
        "batch_size": 2,
        "radius": 1.0,
        "norm": 2,
        **changes,
    }
    options["target_class"] = predicted if options["target_class"] is None else options["target_class"]
    messages = []
    for home in (ours, theirs):
        with pytest.raises((ValueError, NotImplementedError)) as caught:
            home.clever_t(classifier, X, **options)
        messages.append(str(caught.value))
    assert messages[0] == ("Norm 3 not supported" if "norm" in changes else messages[1])


@pytest.mark.parametrize("radius", [1e-3, 7e-4])  # float32 rounds the first up, and the second down.
def test_a_capped_score_is_the_radius_itself(radius):
    classifier = wrapped(linear())
    rival = int(classifier.predict(X[None])[0].argmin())
    assert ours.clever_u(classifier, X, 20, 1, radius, 2, verbose=False) == radius
    assert ours.clever_t(classifier, X, rival, 20, 1, radius, 2) == radius
    assert ours.clever(classifier, X, 20, 1, radius, 2, verbose=False).tolist() == [radius] * 3
