# Overlay: also log to Weights & Biases, as one run across restarts.
trainer:
  logger:
    class_path: WandbLogger
    init_args: {project: relit}
