"""The `Estimator`, its configuration, its one training loop and its hooks."""
