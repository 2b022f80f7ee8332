"""This package plans one IPU: its fusions, their splits over the tiles, their exchanges and their memory."""
