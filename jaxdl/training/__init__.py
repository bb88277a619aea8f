"""Training, prediction and evaluation, and what lets a run be watched, stopped and resumed."""
