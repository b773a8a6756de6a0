"""Splitting a network's weights between ranks, and building one that no rank could hold."""
