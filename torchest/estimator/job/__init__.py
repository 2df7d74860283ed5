"""One task's part in a job: its role, the lock on `model_dir`, and recovery from a lost peer."""
