"""A text classifier as a function of its tokens' embeddings, which have gradients."""

from typing import Any

import torch
from torch import Tensor, nn


class TextClassifier(nn.Module):
    """From embeddings (N, tokens, width) to logits. Positions are added inside, and are not perturbed."""

    def __init__(self, model: Any, tokeniser: Any) -> None:
        super().__init__()
        self.model, self._tokenise = model, tokeniser
        self.most_tokens = min(tokeniser.model_max_length, getattr(model.config, "max_position_embeddings", 0) or 2**31)
        self.multi_label = model.config.problem_type == "multi_label_classification"

    def forward(self, embeddings: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return self.model(inputs_embeds=embeddings, attention_mask=attention_mask).logits

    def _embed(self, text: str) -> Tensor:
        """(tokens, width) on the CPU, with the tokeniser's special tokens and without padding."""
        tokens = self._tokenise(text, verbose=False)["input_ids"]
        if len(tokens) > self.most_tokens:
            raise ValueError(
                f"the text has {len(tokens)} tokens, and the model takes {self.most_tokens} at most: shorten the text"
            )
        table = self.model.get_input_embeddings()
        with torch.no_grad():  # Past the hooks, since another thread may be watching which modules run.
            return table.forward(torch.tensor(tokens, device=table.weight.device)).cpu()
