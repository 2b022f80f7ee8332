"""On one IPU: fusions, their splits over the tiles, their exchanges and their memory."""
