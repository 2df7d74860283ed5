"""Heartbeats, noticing a dead peer, and telling other tasks of a failure."""
