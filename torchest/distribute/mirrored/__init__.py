"""`MirroredStrategy`: synchronous replicas that each hold the whole model."""
