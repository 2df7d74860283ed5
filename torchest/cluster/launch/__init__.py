"""Launchers: reading what they hand a task, starting local processes, and exit codes."""
