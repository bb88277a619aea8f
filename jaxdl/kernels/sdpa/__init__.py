"""Scaled dot-product attention: `passes` has the kernel, and the other files its algorithms.

Axes are named b for rows, h for key heads, g for the query heads of each, q for queries, k for keys
and d for features.
"""
