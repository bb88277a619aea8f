"""Scaled dot-product attention: `passes` has the kernel, and the other files its algorithms."""
