"""Saved models, checkpoints, what identifies a run, and export."""
