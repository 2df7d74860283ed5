"""Forming the group of synchronous replicas, and its all-reduce, all-gather and broadcast."""
