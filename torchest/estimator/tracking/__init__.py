"""Getting what a job reports to its trackers, without ever waiting for them."""
