"""Who am I, and how do we meet."""

from torchest.cluster.topology.cluster_spec import ClusterSpec

__all__ = ["ClusterSpec"]
