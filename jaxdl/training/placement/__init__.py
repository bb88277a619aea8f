"""Where a run's state lives, and how its step is compiled."""
