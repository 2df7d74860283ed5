"""Modules that torchest treats specially when it shards, saves or restores a model."""
