import os
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pyclever.clip.prompts import class_prompts
from pyclever.clip.towers import Towers, load_towers

_TEXTS_AT_ONCE = 64


class ClipAligner(nn.Module):
    """A zero-shot classifier: the cosine similarity (N, K) of each image to each class's prompts.

    It takes colour or grey images (N, 3 or 1, H, W) of any size in [0, 1], and resizes and normalises them itself, with
    gradients. Make one with from_pretrained().

    Attributes:
        class_names: As they stand in the prompts.
        prompts: Each class's texts. They are embedded once, and a class's embeddings are averaged.
    """

    texts: Tensor

    def __init__(self, towers: Towers, class_names: list[str], prompts: list[list[str]]) -> None:
        super().__init__()
        self.towers, self.class_names, self.prompts = towers, class_names, prompts
        flat = [text for texts in prompts for text in texts]
        with torch.no_grad():
            parts = [towers.embed_texts(flat[i : i + _TEXTS_AT_ONCE]) for i in range(0, len(flat), _TEXTS_AT_ONCE)]
        classes = normalize(torch.cat(parts), dim=1).split([len(texts) for texts in prompts])
        self.register_buffer("texts", normalize(torch.stack([some.mean(0) for some in classes]), dim=1))
        self.eval()

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        class_names: Sequence[str],
        *,
        templates: str | Sequence[str] = "a photo of a {}.",
        descriptions: Mapping[str, str | Sequence[str]] | Sequence[str | Sequence[str] | None] | None = None,
        vision: str | os.PathLike[str] | None = None,
    ) -> "ClipAligner":
        """Load an image-text model on the CPU, and embed the classes' prompts.

        Args:
            name: An open_clip model, as "ViT-B-32/laion2b_s34b_b79k" or "hf-hub:ORG/NAME"; a Hugging Face CLIP or
                SigLIP model, as "google/siglip-base-patch16-224"; or a folder that holds either kind. The prefixes
                "open_clip:" and "hf:" say which is meant.
            class_names: One for each of the classifier's logits, in order. ImageNet's ids are turned into names, and
                names without meaning get a CleverWarning.
            templates: One or several texts, with {} for the name.
            descriptions: Texts that stand for a class in place of the templates: by name, or one entry for each class.
            vision: A Hugging Face vision tower that was fine-tuned apart from `name`, by name or as a folder. Its
                weights replace those of that model's own tower.

        Raises:
            ImportError: If the library is missing. The message names the extra to install.
            OSError: If the checkpoint cannot be found or read.
        """
        names, prompts = class_prompts(class_names, templates, descriptions)
        return cls(load_towers(os.fspath(name), None if vision is None else os.fspath(vision)), names, prompts)

    def forward(self, x: Tensor) -> Tensor:
        return normalize(self.towers(x), dim=1) @ self.texts.T
