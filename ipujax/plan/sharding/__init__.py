"""One tensor across IPUs. A stage's IPUs all run one program on their own shards, so it is planned once.

links        which dimensions are best cut alike
propagation  from some cuts to all of them
choice       the cuts of `shards=n`
rewriting    the graph that each IPU runs, by way of `operations` and `resharding`
meshing      all that, for a job
verify       the check that no collective is missing
"""
