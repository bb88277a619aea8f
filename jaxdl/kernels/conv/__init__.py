"""Convolution: its three passes, and the algorithms that they choose from."""
