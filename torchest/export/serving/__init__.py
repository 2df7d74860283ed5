"""Serving exports with the REST and gRPC APIs of TensorFlow Serving."""
