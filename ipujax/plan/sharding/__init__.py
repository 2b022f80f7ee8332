"""Cut tensors across IPUs. A stage's IPUs all run one program on their own shards, so it is planned once.

`factor_graph` says which dimensions are best cut alike, and `propagation` spreads shardings along it.
`choice` picks those of `shards=n`. `rewriting` makes the graph that each IPU runs, by way of `operations`
and `resharding`. `meshing` calls these for a job, and `verify` checks that no collective is missing.
"""
