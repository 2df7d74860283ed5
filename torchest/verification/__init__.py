"""Checks that the user's own job repeats, splits, resumes and exports correctly."""
