"""Scorers, as torchmetrics metrics. Scores run from 0 to 100."""
