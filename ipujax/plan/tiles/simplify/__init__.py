"""Drop work that JAX traces but that no compiler would run, so that a time does not depend on spelling."""

from ipujax.graph.ir import Graph
from ipujax.plan.tiles.simplify.constants import fold_scalars, fold_tables
from ipujax.plan.tiles.simplify.hoisting import hoist_invariants
from ipujax.plan.tiles.simplify.reductions import drop_trivial_reductions, fold_squares
from ipujax.plan.tiles.simplify.scans import prune_scans, scan_indexed_rows
from ipujax.plan.tiles.simplify.subexpressions import share_subexpressions
from ipujax.plan.tiles.simplify.sums import join_padded_terms, widen_sums


def simplify(graph: Graph) -> Graph:
    """Return a placed graph with the same inputs and outputs, and less work.

    Work is hoisted out of loops here, but the rest of a body is simplified when it is planned.
    """
    graph = fold_scalars(graph)
    if any(node.bodies for node in graph.nodes):
        graph = scan_indexed_rows(graph)
        graph = hoist_invariants(graph)
        graph = prune_scans(graph)
    graph = share_subexpressions(graph)
    graph = fold_tables(graph)
    graph = join_padded_terms(graph)
    graph = drop_trivial_reductions(graph)
    graph = fold_squares(graph)
    graph = widen_sums(graph)
    return graph.pruned()
