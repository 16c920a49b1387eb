"""Steps before a model that are meant to undo a perturbation."""
