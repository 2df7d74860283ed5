"""Strategies: how one program runs on many replicas."""
