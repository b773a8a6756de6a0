"""How checkpoints lie on disk. The rest of relit goes through `relit.run.checkpoints`."""
