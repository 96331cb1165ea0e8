"""The inputs and users of each node, kept up to date as the planner takes nodes out."""

from .graph import Graph, Node


class Wiring:
    def __init__(self, graph: Graph) -> None:
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self.inputs = {node: list(node.inputs) for node in graph.nodes}
        self.users: dict[Node, list[Node | None]] = {node: [] for node in graph.nodes}
        """A user is listed once per read. None is an output. Dead nodes are not users."""
        for node in graph.outputs:
            self.users[node].append(None)
        for node in reversed(graph.nodes):
            for source in node.inputs if self.users[node] else ():
                self.users[source].append(node)

    def only_user(self, node: Node) -> Node | None:
        users = self.users[node]
        return users[0] if len(users) == 1 else None

    def bypass(self, node: Node) -> None:
        """The users of `node` read its input instead."""
        source, users = self.inputs[node][0], self.users[node]
        self.users[source].remove(node)
        self.users[source] += users
        self.users[node] = []
        for user in filter(None, users):
            self.inputs[user] = [source if x is node else x for x in self.inputs[user]]
