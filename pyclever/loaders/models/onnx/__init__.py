"""An ONNX file as a PyTorch module.

The file is read as a function of one input, so that a batch size that is fixed in it does not matter. Each operator
then becomes the PyTorch function that the network's author would have called on a batch, and that the graph knows.
"""
