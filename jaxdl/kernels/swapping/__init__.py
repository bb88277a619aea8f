"""`accelerate`: puts these kernels into anyone's function."""
