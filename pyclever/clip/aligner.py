import os
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pyclever.clip.prompts import class_prompts
from pyclever.clip.towers import Towers, load_towers

_TEXTS_AT_ONCE = 64


class ClipAligner(nn.Module):
    """A zero-shot classifier built from an image-text model such as CLIP, for use as the aligner of a MultiShield.

    It returns the cosine similarity of each image to each class's text prompts. Create one with
    `ClipAligner.from_pretrained`. See docs/shield.md.

    Attributes:
        class_names: The class names as they appear in the prompts.
        prompts: For each class, the list of its prompts. They are embedded once, and the embeddings of a class are
            averaged.
        texts: The embedding of each class, normalised to length 1, with one row for each class.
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
        """Load an image-text model on the CPU, and embed the prompts of the classes.

        Args:
            name: An open_clip model, such as "ViT-B-32/laion2b_s34b_b79k" or "hf-hub:ORG/NAME"; a Hugging Face CLIP or
                SigLIP model, such as "google/siglip-base-patch16-224"; or a folder that holds either kind. The prefix
                "open_clip:" or "hf:" selects the library explicitly.
            class_names: One name for each of the classifier's logits, in the same order. ImageNet ids are converted to
                names. Names without a meaning, such as "class 1", give a CleverWarning.
            templates: One or several prompt templates, with {} where the class name goes.
            descriptions: Prompts to use for particular classes instead of the templates: a dict from class names to
                texts, or a list with one entry for each class.
            vision: A separately fine-tuned Hugging Face vision tower, as a name or a folder. Its weights replace those
                of the vision tower of the model `name`.

        Returns:
            The aligner, in eval mode.

        Raises:
            ImportError: If the model's library is not installed. The message names the extra to install.
            OSError: If the checkpoint cannot be found or read.
            ValueError: If the class names, templates or descriptions are invalid, or the model is of an unsupported
                kind.
        """
        names, prompts = class_prompts(class_names, templates, descriptions)
        return cls(load_towers(os.fspath(name), None if vision is None else os.fspath(vision)), names, prompts)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the similarity of each image to each class.

        Args:
            x: Colour or grey images of any size, with values in [0, 1] and the shape (N, 3 or 1, H, W). The aligner
                resizes and normalises them itself, differentiably.

        Returns:
            The cosine similarities, of shape (N, K).
        """
        return normalize(self.towers(x), dim=1) @ self.texts.T
