"""The record of which workers have joined and left a cluster, by node."""

import time
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Origin:
    """Where a worker comes from. It tells the scheduler when it joins."""

    node: str  # its node's name, which is unique in the cluster
    slots: int  # how many workers that node runs
    restarted: bool = False  # whether it replaces a worker that crashed


@dataclass(eq=False)
class NodeRecord:
    """A node of which at least one worker has joined."""

    slots: int
    finished_before: int  # `Roster.finished` when its first worker joined
    workers: frozenset[str] = frozenset()  # the addresses of those that are connected
    joined: int = 0  # how many have ever joined
    retired: int = 0  # how many were stopped because they cannot use the run's device
    changed: float = 0  # when a worker last joined or left


@dataclass
class Roster:
    """The scheduler's thread adds and removes workers while the main thread reads, so collections are replaced."""

    nodes: dict[str, NodeRecord] = field(default_factory=dict)
    node_of: dict[str, NodeRecord] = field(default_factory=dict)  # by the address of any worker that ever joined
    crashes: int = 0  # workers that died while their node lived on
    finished: int = 0  # tasks

    def add(self, address: str, origin: Origin) -> None:
        node = self.nodes.get(origin.node) or NodeRecord(origin.slots, self.finished)
        self.node_of[address] = node
        node.workers, node.joined, node.changed = node.workers | {address}, node.joined + 1, time.monotonic()
        self.nodes = self.nodes | {origin.node: node}
        self.crashes += origin.restarted

    def remove(self, address: str) -> None:
        if node := self.node_of.get(address):
            node.workers, node.changed = node.workers - {address}, time.monotonic()

    def workers(self) -> set[str]:
        """The addresses of the connected workers."""
        return {address for node in self.nodes.values() for address in node.workers}
