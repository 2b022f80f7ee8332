"""Models from elsewhere as JAX functions. PyTorch modules and Hugging Face models come by way of ONNX."""
