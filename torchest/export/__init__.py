"""Exported models: writing them, loading them without their code, and serving them."""
