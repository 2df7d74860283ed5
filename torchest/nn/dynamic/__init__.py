"""Embedding tables that are keyed by raw ids, and that grow and forget."""
