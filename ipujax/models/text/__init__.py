"""Encoders and decoders, and their checkpoints in Hugging Face's layout."""
