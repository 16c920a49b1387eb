import json
import shutil
import string
import sys

import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize
from torchvision.transforms.functional import pil_to_tensor

from colours import NAMES, classifier, pictures
from pyclever import CleverWarning, ClipAligner, MultiShield, evaluate
from pyclever.clip.prompts import class_prompts

SIGLIP = "google/siglip-base-patch16-224"


def as_images(x):
    return [Image.fromarray((255 * one).round().byte().permute(1, 2, 0).numpy()) for one in x]


def smooth_pictures(height, width):
    x = torch.nn.functional.interpolate(torch.rand(3, 3, 4, 4), (height, width), mode="bilinear")
    return (255 * x).round() / 255


@pytest.mark.parametrize("fit", ["shortest", "squash", "longest"])
@pytest.mark.parametrize("size", [(8, 8), (16, 16), (40, 60), (30, 10)])
def test_it_agrees_with_open_clips_own_pipeline(tiny_clip, tmp_path, fit, size):
    import open_clip

    folder = shutil.copytree(tiny_clip, tmp_path / "clip")
    config = json.loads((folder / "open_clip_config.json").read_text())
    config["preprocess_cfg"]["resize_mode"] = fit
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    model, prepare = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
    texts = open_clip.get_tokenizer(f"local-dir:{folder}")([f"a photo of a {name}." for name in NAMES])
    x = smooth_pictures(*size)
    theirs = torch.stack([prepare(image) for image in as_images(x)])
    aligner = ClipAligner.from_pretrained(folder, NAMES)
    torch.testing.assert_close(aligner.towers.prepare(x), theirs, atol=0.03, rtol=0)
    expected = model.eval().encode_image(theirs, normalize=True) @ model.encode_text(texts, normalize=True).T
    torch.testing.assert_close(aligner(x), expected, atol=0.02, rtol=0)


def test_grey_images_gradients_and_prompts_embedded_once(tiny_clip):
    aligner = ClipAligner.from_pretrained(f"open_clip:{tiny_clip}", NAMES)
    aligner.towers.embed_texts = None
    grey = torch.rand(2, 1, 28, 28, requires_grad=True)
    torch.testing.assert_close(aligner(grey), aligner(grey.repeat(1, 3, 1, 1)))
    assert torch.autograd.grad(aligner(grey).sum(), grey)[0].all()
    for x, message in ((torch.rand(2, 8, 8, 3), "1 or 3"), (255 * grey, r"pixels in \[0, 1\]")):
        with pytest.raises(ValueError, match=message):
            aligner(x)


def test_templates_are_averaged_and_descriptions_replace_them(tiny_clip):
    def texts(**options):
        return ClipAligner.from_pretrained(tiny_clip, NAMES, **options).texts

    first, second = texts(templates="a {}"), texts(templates=["the {} {one}"])
    mixed = texts(templates=["a {}", "the {} {one}"], descriptions={"blue": "a red"})
    torch.testing.assert_close(mixed[:2], normalize(first + second, dim=1)[:2])
    torch.testing.assert_close(mixed[2], first[0])


def test_the_shield_stops_a_blind_attack_and_falls_to_an_adaptive_one(tiny_clip):
    shield, (x, y) = MultiShield(classifier(), ClipAligner.from_pretrained(tiny_clip, NAMES)), pictures(12)
    result = evaluate(shield, x, y, eps=[0.03, 0.2], steps=20, queries=10)
    assert result.clean_accuracy >= 0.75
    assert result.parts["classifier"].curve[0].robust_accuracy == 0
    assert result.parts["non-adaptive"].correct_or_rejected >= 0.75
    assert result.accepted_errors == 1
    assert torch.equal(shield.predict(result.adversarial), result.attacked[:, 1])


@pytest.mark.parametrize("name", ["class 1", "0", "LABEL_12", "n99999999", "c3", " "])
def test_a_name_without_meaning_gets_a_warning_unless_it_is_described(name):
    with pytest.warns(CleverWarning, match="no meaning"):
        class_prompts(["cat", name], "{}", None)
    assert class_prompts(["cat", name], "{}", [None, "a dog"])[1] == [["cat"], ["a dog"]]


def test_imagenet_ids_become_names():
    with pytest.warns(CleverWarning, match="their names are used"):
        assert class_prompts(["n01440764", "n01443537"], "{}", None)[0] == ["tench", "goldfish"]
    names = class_prompts(
        ["n01484850_great_white_shark", "n02012849_crane", "n03126707_crane", "fire_engine"], "{}", None
    )[0]
    assert (names[0], names[3], len(set(names))) == ("great white shark", "fire engine", 4)
    with pytest.warns(CleverWarning, match="never rejected"):
        class_prompts(["cat", "Cat"], "{}", None)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("ViT-B-32", {}, ValueError, "ViT-B-32/TAG, with one of: .*laion2b"),
        ("ViT-B-32/none", {}, ValueError, "ViT-B-32/TAG"),
        ("nonsense", {}, ValueError, "no pretrained model"),
        ("./absent", {}, FileNotFoundError, "does not exist"),
        ("x", {"class_names": "cat"}, TypeError, "list of strings"),
        ("x", {"class_names": ["cat"]}, ValueError, "at least two"),
        ("x", {"templates": "a photo"}, ValueError, "needs {}"),
        ("x", {"descriptions": {"pink": "a pig"}}, ValueError, "not among"),
        ("x", {"descriptions": ["a rose"]}, ValueError, "each of the 3"),
    ],
)
def test_bad_arguments(name, options, error, message):
    with pytest.raises(error, match=message):
        ClipAligner.from_pretrained(name, **{"class_names": NAMES, **options})


def test_a_folder_without_weights_is_an_error_and_not_a_random_model(tiny_clip, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds neither"):
        ClipAligner.from_pretrained(tmp_path, NAMES)
    shutil.copy(tiny_clip / "open_clip_config.json", tmp_path)
    with pytest.raises(OSError, match=r"cannot load the image-text model.*hf download"):
        ClipAligner.from_pretrained(tmp_path, NAMES)


@pytest.mark.parametrize(
    ("library", "name", "extra"), [("open_clip", "ViT-B-32/openai", "clip"), ("transformers", f"hf:{SIGLIP}", "hf")]
)
def test_a_missing_library_says_what_to_install(monkeypatch, library, name, extra):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf'needs the package {library}.*pip install "\.\[{extra}\]"'):
        ClipAligner.from_pretrained(name, NAMES)


def hugging_faces_own(name, names, x, padding):
    transformers = pytest.importorskip("transformers")
    model, processor = transformers.AutoModel.from_pretrained(name), transformers.AutoProcessor.from_pretrained(name)
    batch = processor(
        text=[f"a photo of a {name}." for name in names], images=as_images(x), padding=padding, return_tensors="pt"
    )
    with torch.no_grad():
        output = model(**batch)
    return output.image_embeds @ output.text_embeds.T


def test_a_hugging_face_clip_from_a_folder(tmp_path, tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz." for end in ("", "</w>")]
    vocabulary = {token: i for i, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {**tower, "vocab_size": len(vocabulary), "bos_token_id": len(letters), "eos_token_id": len(letters) + 1}
    config = transformers.CLIPConfig(text_config=text, vision_config={**tower, "image_size": 16, "patch_size": 8})
    transformers.CLIPModel(config).save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    transformers.CLIPTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    transformers.CLIPImageProcessor(size={"shortest_edge": 20}, crop_size=16).save_pretrained(tmp_path)
    x = smooth_pictures(30, 45)
    expected = hugging_faces_own(tmp_path, NAMES, x, True)
    assert expected.std(0).min() > 0.005
    torch.testing.assert_close(ClipAligner.from_pretrained(tmp_path, NAMES)(x), expected, atol=0.001, rtol=0)

    # A vision tower that was saved apart gives what the whole model gives with that tower inside.
    whole, tuned = transformers.CLIPModel.from_pretrained(tmp_path), transformers.CLIPVisionModel(config.vision_config)
    tuned.save_pretrained(vision := tmp_path / "vision")
    found = ClipAligner.from_pretrained(tmp_path, NAMES, vision=vision)(x)
    assert (found - expected).abs().max() > 0.01
    whole.vision_model = getattr(tuned, "vision_model", tuned)
    whole.save_pretrained(merged := shutil.copytree(tmp_path, tmp_path_factory.mktemp("merged"), dirs_exist_ok=True))
    torch.testing.assert_close(found, hugging_faces_own(merged, NAMES, x, True), atol=0.001, rtol=0)
    with pytest.raises(ValueError, match="a vision tower alone"):
        ClipAligner.from_pretrained(vision, NAMES)
    transformers.CLIPVisionModelWithProjection(config.vision_config).save_pretrained(vision)
    with pytest.raises(ValueError, match=r"its own visual_projection"):
        ClipAligner.from_pretrained(tmp_path, NAMES, vision=vision)
    transformers.CLIPVisionConfig(**tower, image_size=32, patch_size=8).save_pretrained(vision)
    with pytest.raises(ValueError, match="its image_size is 32, and not 16"):
        ClipAligner.from_pretrained(tmp_path, NAMES, vision=vision)


def test_siglip_gets_lower_case_from_a_tokeniser_that_keeps_capitals(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters]
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = {**tower, "vocab_size": len(tokens)}, {**tower, "image_size": 16, "patch_size": 8}
    transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=vision)).save_pretrained(
        tmp_path
    )
    tokenizers = pytest.importorskip("tokenizers")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokeniser = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="<pad>")
    tokeniser.save_pretrained(tmp_path)
    transformers.SiglipImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path)
    assert tokeniser("Cat")["input_ids"] != tokeniser("cat")["input_ids"]
    lower, upper = (ClipAligner.from_pretrained(tmp_path, names).texts for names in (["cat", "dog"], ["Cat", "DOG"]))
    assert torch.equal(lower, upper)
    assert not torch.equal(*lower)


def test_siglip_on_real_images(zoo):
    names, (x, y) = (zoo.DATA / "cifar10" / "classes.txt").read_text().split(), zoo.load_data("cifar10", 5)
    aligner = ClipAligner.from_pretrained(SIGLIP, names)
    assert (aligner(x).argmax(1) == y).sum() >= 4
    # Pillow rounds to 8 bits as it resizes, which SigLIP notices. So the two steps are compared apart.
    large = torch.stack([pil_to_tensor(image.resize((224, 224), Image.BICUBIC)) for image in as_images(x)]) / 255
    assert (aligner.towers.prepare(x) - aligner.towers.prepare(large)).abs().mean() < 2 / 255 / 2
    torch.testing.assert_close(aligner(large), hugging_faces_own(SIGLIP, names, large, "max_length"), atol=1e-4, rtol=0)
