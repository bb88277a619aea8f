"""Export to ONNX: the network is traced with symbolic sizes, and its jaxpr is translated."""
