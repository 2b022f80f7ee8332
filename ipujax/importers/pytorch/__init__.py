"""PyTorch modules and Hugging Face architectures, by way of PyTorch's ONNX exporter."""
