"""The `cluster` key of an SAE or of an activation set."""

from collections.abc import Sequence

from pydantic import field_validator

from sae_pipeline.config.fields import Count, Section, Text


class Cluster(Section):
    nodes: Count = 1
    """Machines that work together, each with `devices` devices."""
    rendezvous: Text | None = None
    """`host:port` or `interface:port` of the machine that runs the step. Its ranks meet there, and nowhere else."""

    @field_validator("rendezvous")
    @classmethod
    def _has_a_port(cls, text: str | None) -> str | None:
        host, _, port = (text or "").rpartition(":")
        if text and not (host and port.isdecimal() and int(port) < 1 << 16):
            raise ValueError("expected `host:port`, such as gpu1:29400")
        return text

    @classmethod
    def largest(cls, clusters: Sequence["Cluster"]) -> "Cluster":
        """For work that they all take part in."""
        addresses = (each.rendezvous for each in clusters if each.rendezvous)
        return cls(nodes=max(each.nodes for each in clusters), rendezvous=next(addresses, None))
