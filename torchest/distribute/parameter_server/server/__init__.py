"""A parameter server: its shard of the parameters, and the dispatcher of steps."""
