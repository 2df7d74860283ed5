"""A worker's side of parameter-server training: pulling values and pushing gradients."""
