"""The graph's records."""

import dataclasses

from ipujax.graph.ir import COPY, Node


def test_a_moved_node_keeps_every_other_field():
    given = {field.name: object() for field in dataclasses.fields(Node) if field.init} | {"primitive": COPY}
    node = Node(**given)
    for moved, changes in ((node.on((3,)), {"placement": (3,)}), (node.reading(()), {"inputs": ()})):
        assert {name: getattr(moved, name) for name in given} == given | changes
