"""Tokenizers: a checkpoint's own, or one that is built from the training text."""
