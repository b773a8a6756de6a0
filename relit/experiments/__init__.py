"""Sweeps of many runs, and the table that compares them. Nothing here imports torch."""
