"""Single kernels on shapes from real networks. `experiments.benchmarks.kernels` runs them."""
