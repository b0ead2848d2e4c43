"""The runtimes that map features to log-probabilities: PyTorch and ONNX Runtime."""
