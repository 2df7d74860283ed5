"""The contestants. Each is a module of functions that do one run and return its figures."""
