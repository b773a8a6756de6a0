"""What `BaseDataModule` is built from: one way into both pipelines, loaded and streamed."""
