"""Piecewise-linear networks, lowered to Triton products that carry each point's difference from its input."""
