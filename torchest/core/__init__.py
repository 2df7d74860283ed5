"""What every other package shares: specs, errors, nested batches, seeds and files."""
