"""A reader for each format in which graphs are published."""
