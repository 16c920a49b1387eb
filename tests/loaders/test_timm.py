import pytest
import torch
from PIL import Image

from pyclever.loaders.data.api import load_data
from pyclever.loaders.models import load_model


def test_photographs_get_timms_own_logits_from_pixels_in_0_1(zoo):
    timm = pytest.importorskip("timm")
    folder = zoo.DATA / "imagenet" / "images"
    loaded = load_model("timm:resnet18.a1_in1k")
    inputs = load_data(folder, loaded)
    x, labels = inputs.gather(range(2))
    assert 0 <= x.min() < x.max() <= 1
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(Image.open(folder / name).convert("RGB")) for name in inputs.ids[:2]]))
    torch.testing.assert_close(loaded.model(x), expected, rtol=1e-4, atol=1e-4)
    through_hf = load_model("hf:timm/resnet18.a1_in1k")
    assert torch.equal(through_hf.model(load_data(folder, through_hf).gather(range(2))[0]), loaded.model(x))
    assert through_hf.synsets == loaded.synsets
    assert labels == expected.argmax(1).tolist() == [0, 1]
