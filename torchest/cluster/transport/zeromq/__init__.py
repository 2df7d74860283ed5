"""Calls over ZeroMQ. `transport`, `keys` and `frames` can be imported without pyzmq."""
