"""Whole training steps of seven models in jaxdl, Flax, Keras and PyTorch."""
