"""`fit`: its loop, history and listeners, and pretraining."""
