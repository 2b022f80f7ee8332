"""The networks of published runs, rebuilt from their sizes alone. Nothing here has weights, only shapes."""
