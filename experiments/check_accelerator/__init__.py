"""Compares what jaxdl computes on a GPU or a TPU with what it computes on the CPU."""
