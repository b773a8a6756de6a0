"""The records and batches of the pixel tasks: screenshots and photos."""
