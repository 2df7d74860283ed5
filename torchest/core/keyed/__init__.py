"""Rows that are found by a 64-bit id, and whose number changes."""
