"""Starting a new model from the weights of an earlier one."""
