"""Who is who: the cluster, and each task's role and rank in it."""
