"""Give every node and value an IPU, and copy over the links what is needed elsewhere."""

from collections.abc import Mapping

from ipujax.graph.control import gives_results, wiring
from ipujax.graph.ir import COPY, FIRST_IPU, Graph, Node, Site, Value, producers, total_bytes
from ipujax.ops import is_view


def place(
    graph: Graph,
    homes: Mapping[Value, Site],
    returns: Mapping[int, Value | Site],
    default: Site = FIRST_IPU,
) -> Graph:
    """Markers come first. Then work follows the inputs that have `homes`, then its largest operand.

    Other inputs live where they are first used. `returns` are outputs that must end up on a site,
    or beside an input.
    """
    nodes = _assign(graph, homes, default)
    sites, made_by, placed = dict(homes), producers(nodes), []
    copies: dict[tuple[Value, Site], Value] = {}

    def bring(value: Value, site: Site, reader: Node) -> Value:
        if value.is_literal or sites.setdefault(value, site) == site:
            return value
        if (value, site) not in copies:
            maker, copy = made_by.get(value), value.twin()
            if maker and is_cheap_view(maker):  # a broadcast is repeated there, not sent
                inputs = tuple(bring(operand, site, reader) for operand in maker.inputs)
                placed.append(maker._replace(inputs=inputs, outputs=(copy,), site=site))
            else:
                placed.append(reader.beside(COPY, (value,), copy, site=site, channel="link"))
            copies[value, site], sites[copy] = copy, site
        return copies[value, site]

    for node in nodes:
        wanted, given = _ports(node)
        inputs = tuple(bring(value, site, node) for value, site in zip(node.inputs, wanted))
        placed.append(node._replace(inputs=inputs))
        sites.update(zip(node.outputs, given))
    for value in graph.inputs:
        sites.setdefault(value, default)
    outputs = list(graph.outputs)
    for index, like in returns.items():
        site = sites[like] if isinstance(like, Value) else like
        outputs[index] = bring(outputs[index], site, made_by.get(outputs[index]) or Node(COPY, (), ()))
    return Graph(graph.inputs, tuple(placed), tuple(outputs), sites)


def is_cheap_view(node: Node) -> bool:
    """A view with no more behind it than it shows, so that it is better made again than kept or sent."""
    return is_view(node) and len(node.outputs) == 1 and total_bytes(node.inputs) <= node.outputs[0].nbytes


def on_site(graph: Graph, site: Site) -> Graph:
    """A graph whose nodes, loops included, all run on one site."""
    nodes = (
        node._replace(site=site, bodies=tuple(on_site(b, site) for b in node.bodies)) for node in graph.nodes
    )
    return graph._replace(nodes=tuple(nodes), sites=dict.fromkeys(graph.inputs, site))


def _assign(graph: Graph, homes: Mapping[Value, Site], default: Site) -> list[Node]:
    known, homely, nodes = dict(homes), set(homes), list(graph.nodes)

    def settle(index: int, site: Site) -> None:
        # A loop whose weights are all on one IPU runs there, and has its other operands brought once.
        has_one_home = {known[value] for value in nodes[index].inputs if value in homely} == {site}
        node = nodes[index] = _with_placed_bodies(
            nodes[index]._replace(site=site), {} if has_one_home else known
        )
        wanted, given = _ports(node)
        for value, where in zip(node.inputs, wanted):
            known.setdefault(value, where)
        known.update(zip(node.outputs, given))

    undecided = []
    for index, node in enumerate(nodes):
        largest = max((value.size for value in node.inputs), default=0)
        leaders = [v for v in node.inputs if v in homely] or [v for v in node.inputs if v.size == largest]
        leaders = sorted((v for v in leaders if v in known and not v.is_literal), key=lambda v: -v.size)
        marks = [inner.scope.ipu for inner in (node, *(n for body in node.bodies for n in body.walk()))]
        if (ipu := next((mark for mark in marks if mark is not None), None)) is not None:
            settle(index, (ipu,))
        elif leaders:
            settle(index, known[leaders[0]])
        else:
            undecided.append(index)
        if leaders and leaders[0] in homely and (is_view(node) or node.name == "convert_element_type"):
            homely.update(node.outputs)
    # The rest join their first reader, or failing that any operand.
    orphans = []
    for index in reversed(undecided):
        if site := next((known[value] for value in nodes[index].outputs if value in known), None):
            settle(index, site)
        else:
            orphans.append(index)
    for index in reversed(orphans):
        operands = (value for value in nodes[index].inputs if value in known and not value.is_literal)
        settle(index, known.get(max(operands, key=lambda value: value.size, default=None), default))  # pyright: ignore
    return nodes


def _with_placed_bodies(node: Node, known: Mapping[Value, Site]) -> Node:
    """Inside, work follows the operands that already have a place. The largest body decides the rest."""
    if not node.bodies:
        return node
    wires, bodies = wiring(node), list(node.bodies)
    operand_sites = {
        i: known[value] for i, value in enumerate(node.inputs) if value in known and value.size > 1
    }
    if len(set(operand_sites.values())) < 2:
        operand_sites = {}
    returns: dict[int, Value | Site] = {}
    for number in sorted(range(len(bodies)), key=lambda number: -len(bodies[number].nodes)):
        body, operands = bodies[number], wires.operands[number]
        homes = {value: operand_sites[i] for value, i in zip(body.inputs, operands) if i in operand_sites}
        if node.name != "cond":
            carried = (value for value, i in zip(body.inputs, operands) if i in wires.carried)
            returns = dict(enumerate(carried)) if gives_results(node, number) else {}
        body = bodies[number] = place(body, homes, returns, node.site)
        operand_sites.update(zip(operands, map(body.site, body.inputs)))
        returns = {
            i: body.sites[value] for i, value in enumerate(body.outputs) if value in body.sites
        } | returns
    return node._replace(bodies=tuple(bodies))


def _ports(node: Node) -> tuple[list[Site], list[Site]]:
    """Where a node wants its operands, and where it leaves its results."""
    wanted, given = [node.site] * len(node.inputs), [node.site] * len(node.outputs)
    if node.bodies:
        wires = wiring(node)
        for number, (body, operands) in enumerate(zip(node.bodies, wires.operands)):
            for value, index in zip(body.inputs, operands):
                wanted[index] = body.site(value)
            if gives_results(node, number):
                given = [body.sites.get(value, site) for value, site in zip(body.outputs, given)]
        given[: len(wires.carried)] = wanted[wires.carried.start : wires.carried.stop]
    return wanted, given
