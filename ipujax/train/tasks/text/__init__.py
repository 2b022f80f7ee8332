"""The tasks of encoders and decoders."""
