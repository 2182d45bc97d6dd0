"""The sections that say where a run computes. They change no result."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from pipeline.backends.device import DeviceChoice
from pipeline.config.base import Auto, Count, OutputPath, Section
from pipeline.limits import MIN_CHUNK

ChunkLength = Annotated[Count, Field(ge=MIN_CHUNK)]


class ComputeConfig(Section):
    device: DeviceChoice = "auto"
    chunk: Auto | ChunkLength | tuple[ChunkLength, ...] = "auto"
    workers: Auto | Count = "auto"
    threads: Auto | Count = "auto"
    scratch: OutputPath | None = None


class ClusterConfig(Section):
    kind: Literal["local"] = "local"
    dashboard: str | None = "127.0.0.1:8787"

    @field_validator("dashboard", mode="before")
    @classmethod
    def _host_and_port(cls, address: object) -> str | None:
        """Dask takes a missing host for every interface; here it is loopback."""
        if address is None or address is False:
            return None
        host, _, port = str(address).rpartition(":")
        if not port.isdecimal() or int(port) > 65535:
            raise ValueError("should be HOST:PORT, a port, or null")
        return f"{host or '127.0.0.1'}:{port}"
