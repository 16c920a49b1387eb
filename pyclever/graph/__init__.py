"""A model as a graph of typed operations: the trace, the operations, the passes and the reference interpreter."""
