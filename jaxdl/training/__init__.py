"""`Trainer` and the pure step."""
