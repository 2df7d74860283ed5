"""`train_and_evaluate`: who does what."""
