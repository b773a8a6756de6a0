"""Callbacks. Each works on any LightningModule."""
