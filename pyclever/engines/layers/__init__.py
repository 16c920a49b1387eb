"""A graph as fused layers on flat rows of elements: the lowering that lanes and tensor_core share."""
