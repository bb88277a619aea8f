"""`predict` and `evaluate`."""
