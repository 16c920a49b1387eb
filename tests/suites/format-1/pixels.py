"""The model and the data of the stored sample."""

import torch


def model():
    return lambda x: x.flatten(1)


def data():
    gaps, second = torch.tensor([0.05, 0.05, 0.15, 0.15, 0.25, 0.35, -0.1, 0.45]), torch.full((8,), 0.25)
    return torch.stack([second + gaps, second], dim=1).view(8, 1, 1, 2), torch.zeros(8, dtype=torch.long)
