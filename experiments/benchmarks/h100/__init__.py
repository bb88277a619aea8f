"""What XLA's GPU compiler makes of a training step for an H100. It needs no GPU."""
