"""`MirroredStrategy`: synchronous replicas on DistributedDataParallel."""
