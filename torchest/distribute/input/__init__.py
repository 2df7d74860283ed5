"""Dividing an input between replicas, and finding a saved position in it again."""
