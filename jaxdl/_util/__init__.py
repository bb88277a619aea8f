"""Helpers that every part may use, and that know of none."""
