"""The operations of a `Dataset`, one to a file."""
