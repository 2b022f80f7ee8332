"""This package has the public transforms."""

from ipujax.transforms.jit import jit
from ipujax.transforms.pipeline import pipeline
from ipujax.transforms.tile_map import tile_map
from ipujax.transforms.train_step import train_step

__all__ = ["jit", "pipeline", "tile_map", "train_step"]
