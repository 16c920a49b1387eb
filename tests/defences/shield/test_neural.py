import pytest
import torch
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

from pyclever import NeuralRejection, clever, evaluate
from pyclever.loaders.data.digits import load_digits, train_network
from toys import convnet


@pytest.fixture(scope="module")
def digits():
    (x, y), test = load_digits()
    return train_network(x, y), x[:600], y[:600], *test


def test_the_decision_values_are_scikit_learns(digits):
    model, x, y, test, _ = digits
    with torch.no_grad():
        train, held = (model[:-1](part).double() for part in (x, test))
    theirs = OneVsRestClassifier(SVC(C=10, gamma=1 / train.var(0, correction=0).sum().item())).fit(train, y)
    torch.testing.assert_close(
        NeuralRejection.fit(model, x, y)(test).logits.double(),
        torch.from_numpy(theirs.decision_function(held)),
        atol=2e-3,
        rtol=0,
    )


@pytest.mark.parametrize("layers", [1, 3])
def test_a_baseline_rejects_blind_examples_and_falls_to_adaptive_ones(digits, layers):
    model, x, y, test, labels = digits
    shield = NeuralRejection.fit(model, x, y, layers=layers)
    shield.calibrate(test[:100], 0.1)
    result = evaluate(shield, test[:100], labels[:100], eps=0.3, attack="pgd", steps=20)
    assert (len(shield.machines), result.clean_rejection_ratio) == (layers, 0.1)
    assert result.clean_accepted_accuracy > 0.97
    assert result.parts["non-adaptive"].rejection_ratio > 0.5
    assert result.attack_success_rate > 0.9
    assert torch.equal(shield.predict(result.adversarial), result.attacked[:, 0])
    assert not any(part._forward_hooks for part in model.modules())


def test_named_layers_and_bad_arguments():
    model, x, y = convnet(), torch.rand(12, 3, 8, 8), torch.arange(12) % 4
    shield = NeuralRejection.fit(model, x, y, layers=["1", "4"])
    assert [machine.vectors.shape[1] for machine in shield.machines] == [6 * 4 * 4, 216]
    assert model.training
    for options, message in (
        ({"layers": ["head"]}, "name submodules"),
        ({"layers": 5}, "too few stages"),
        ({"y": y % 3}, "each of the classes"),
    ):
        with pytest.raises(ValueError, match=message):
            NeuralRejection.fit(model, x, **{"y": y, **options})
    with pytest.raises(TypeError, match="not for Neural Rejection"):
        clever(shield, x)
