"""This package cuts a function into stages, and places them on IPUs."""
