"""Data parallelism: strategies that share a training step between devices."""

from jaxdl.parallel.strategy import AllReduce

__all__ = ["AllReduce"]
