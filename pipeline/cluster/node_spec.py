"""The two messages that a node is given, each as a line of JSON: its spec, and then the scheduler's contact."""

from pydantic import BaseModel

from pipeline.cluster.resources import WorkerSlot
from pipeline.config.compute import ComputeConfig


class _Message(BaseModel, frozen=True):
    def line(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"


class NodeSpec(_Message, frozen=True):
    """Which workers a node should start."""

    compute: ComputeConfig
    large: bool  # whether the run is large enough for several workers on each GPU
    interface: str | None = None  # the network that workers listen on
    cores: int | None = None  # what the node's job asked for
    slots: tuple[WorkerSlot, ...] | None = None  # set for a local node; any other plans its workers itself


class Contact(_Message, frozen=True):
    """The scheduler's address and TLS credentials. Whoever has them can run code on the cluster."""

    address: str
    certificate: str
    key: str
