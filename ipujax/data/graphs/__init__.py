"""Data sets of graphs, and the packs, neighbourhoods and links that are made from them."""
