"""How visible a perturbation is. Each metric takes two batches with values in [0, 1], and gives a number an input."""
