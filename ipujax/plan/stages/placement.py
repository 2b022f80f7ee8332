"""Give every node and value an IPU, and copy over the links what is needed elsewhere."""

from collections.abc import Mapping, Sequence

from ipujax.graph.control import gives_results, wiring
from ipujax.graph.ir import COPY, FIRST_IPU, Graph, Node, Site, Value, producers, total_bytes
from ipujax.ops import PRODUCTS, is_view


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
    nodes = _Assignment(graph, homes, default).nodes
    sites = dict(homes)
    made_by = producers(nodes)
    placed = []
    copies: dict[tuple[Value, Site], Value] = {}

    def bring(value: Value, site: Site, reader: Node) -> Value:
        if value.is_literal or sites.setdefault(value, site) == site:
            return value
        if (value, site) not in copies:
            maker, copy = made_by.get(value), value.another()
            if maker and is_cheap_view(maker):  # a broadcast is repeated there, not sent
                inputs = tuple(bring(operand, site, reader) for operand in maker.inputs)
                placed.append(maker.replace(inputs=inputs, outputs=(copy,), site=site))
            else:
                placed.append(reader.beside(COPY, (value,), copy, site=site, channel="link"))
            copies[value, site], sites[copy] = copy, site
        return copies[value, site]

    for node in nodes:
        if node.bodies or _has_remote_operand(node, sites):
            wanted, given = _sites_around(node)
            inputs = [bring(value, site, node) for value, site in zip(node.inputs, wanted)]
            placed.append(node.reading(tuple(inputs)))
            sites.update(zip(node.outputs, given))
        else:
            placed.append(node)
            for value in node.outputs:
                sites[value] = node.site
    for value in graph.inputs:
        sites.setdefault(value, default)
    outputs = list(graph.outputs)
    for index, like in returns.items():
        site = sites[like] if isinstance(like, Value) else like
        outputs[index] = bring(outputs[index], site, made_by.get(outputs[index]) or Node(COPY, (), ()))
    return Graph(graph.inputs, tuple(placed), tuple(outputs), sites)


def _has_remote_operand(node: Node, sites: Mapping[Value, Site]) -> bool:
    """Or one that has no site yet."""
    return any(sites.get(value) != node.site for value in node.inputs if not value.is_literal)


def is_cheap_view(node: Node) -> bool:
    """A view with no more behind it than it shows, so that it is better made again than kept or sent."""
    return is_view(node) and len(node.outputs) == 1 and total_bytes(node.inputs) <= node.outputs[0].nbytes


def on_site(graph: Graph, site: Site) -> Graph:
    """A graph whose nodes, loops included, all run on one site."""
    nodes = (
        node.replace(site=site, bodies=tuple(on_site(b, site) for b in node.bodies))
        if node.bodies
        else node.on(site)
        for node in graph.nodes
    )
    return graph._replace(nodes=tuple(nodes), sites=dict.fromkeys(graph.inputs, site))


class _Assignment:
    """Decides each node's site, in the order of the graph."""

    def __init__(self, graph: Graph, homes: Mapping[Value, Site], default: Site) -> None:
        self.nodes = list(graph.nodes)
        self._known = dict(homes)
        self._weights = set(homes)  # with their views and casts
        # Where a value was multiplied with a weight of some size. That weight's gradient belongs there.
        self._met: dict[tuple[Value, int], Site] = {}
        undecided = [index for index in range(len(self.nodes)) if not self._follow_operands(index)]
        # The rest join their first reader, or failing that any operand.
        orphans = [index for index in reversed(undecided) if not self._follow_readers(index)]
        for index in reversed(orphans):
            self._settle(index, self._site_of_largest(self.nodes[index].inputs) or default)

    def _follow_operands(self, index: int) -> bool:
        node = self.nodes[index]
        if self._weights.isdisjoint(node.inputs):
            site = _marked_site(node) or self._site_of_gradient(node) or self._site_of_largest_operand(node)
        else:
            weights = [value for value in node.inputs if value in self._weights]
            site = _marked_site(node) or self._site_of_largest(weights)
            if site and node.name in PRODUCTS:
                self._met.update(((value, weight.size), site) for weight in weights for value in node.inputs)
            if is_view(node) or node.name == "convert_element_type":
                self._weights.update(node.outputs)
        if site:
            self._settle(index, site)
        return bool(site)

    def _follow_readers(self, index: int) -> bool:
        site = next((self._known[value] for value in self.nodes[index].outputs if value in self._known), None)
        if site:
            self._settle(index, site)
        return bool(site)

    def _site_of_gradient(self, node: Node) -> Site | None:
        if node.name not in PRODUCTS or not node.scope.transposed:
            return None
        return next(
            filter(None, (self._met.get((value, node.outputs[0].size)) for value in node.inputs)), None
        )

    def _site_of_largest_operand(self, node: Node) -> Site | None:
        """None if that has no site yet."""
        size = 0
        for value in node.inputs:
            size = value.size if value.size > size else size
        return self._site_of_largest(node.inputs, size)

    def _site_of_largest(self, values: Sequence[Value], least_size: int = 0) -> Site | None:
        """Of those that have a site."""
        site = None
        for value in values:
            if value.size >= least_size and value in self._known and not value.is_literal:
                site = self._known[value]
                least_size = value.size + 1
        return site

    def _settle(self, index: int, site: Site) -> None:
        node = self.nodes[index] = self.nodes[index].on(site)
        if node.bodies:
            self._settle_bodies(index)
            return
        for value in node.inputs:
            self._known.setdefault(value, site)
        for value in node.outputs:
            self._known[value] = site

    def _settle_bodies(self, index: int) -> None:
        """A loop whose weights are all on one IPU runs there, and has its other operands brought once."""
        node = self.nodes[index]
        has_one_home = {self._known[value] for value in node.inputs if value in self._weights} == {node.site}
        node = self.nodes[index] = _with_placed_bodies(node, {} if has_one_home else self._known)
        wanted, given = _sites_around(node)
        for value, where in zip(node.inputs, wanted):
            self._known.setdefault(value, where)
        self._known.update(zip(node.outputs, given))


def _marked_site(node: Node) -> Site | None:
    if node.scope.ipu is not None:
        return (node.scope.ipu,)
    for body in node.bodies:
        if site := next(filter(None, map(_marked_site, body.nodes)), None):
            return site
    return None


def _with_placed_bodies(node: Node, known: Mapping[Value, Site]) -> Node:
    """Inside, work follows the operands that already have a place. The largest body decides the rest."""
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
    return node.replace(bodies=tuple(bodies))


def _sites_around(node: Node) -> tuple[list[Site], list[Site]]:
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
