"""Synchronous replicas that each hold a part of the weights, on FSDP2."""
