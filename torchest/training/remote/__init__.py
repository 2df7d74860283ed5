"""Sending a job to servers that are already running, and those servers."""
