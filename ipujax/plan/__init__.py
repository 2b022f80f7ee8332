"""From a graph to a `Plan`.

The passes, in order: `place` (IPUs and link copies), `offload`, `fuse` (tasks and their order),
`search` (a split for each), `supersteps` (exchanges), `memory`, `verify`. `call` runs them for `jit`.
`pipeline` first cuts the function with `stages`, `balance` and `slots`, then runs them for each slot.
"""

from ipujax.plan.plan import Plan

__all__ = ["Plan"]
