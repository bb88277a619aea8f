"""Turns the columns of a table into a network's inputs and labels."""
