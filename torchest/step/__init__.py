"""One training step: forward, backward, reduce, clip and update, whatever the strategy."""
