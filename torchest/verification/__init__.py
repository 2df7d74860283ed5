"""Tries torchest's promises on the user's own job."""
