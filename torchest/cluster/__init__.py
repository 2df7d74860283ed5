"""Who am I, and how do we meet."""

from torchest.cluster.spec import ClusterSpec

__all__ = ["ClusterSpec"]
