"""Evaluating and exporting checkpoints, on the trainers or on an evaluator task."""
