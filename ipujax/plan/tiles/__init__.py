"""On one IPU: tasks, their splits over the tiles, their exchanges and their memory."""
