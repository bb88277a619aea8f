"""Hugging Face's checkpoints as networks of built-in layers, one family a file."""
