"""ONNX graphs as JAX functions."""
