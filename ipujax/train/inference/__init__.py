"""Predicting and generating with a trained or published model."""
