"""One DataModule per task, and the loader and splits beneath them."""
