"""From a name or a file to a model, with its preprocessing."""

from pyclever.loaders.models.api import load_model

__all__ = ["load_model"]
