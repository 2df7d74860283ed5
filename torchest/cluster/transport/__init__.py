"""Moving bytes between processes: addresses, the key-value store, RPC and signed channels."""
