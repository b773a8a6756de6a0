# Overlay: also log to TensorBoard, in the run directory's tensorboard/.
trainer:
  logger:
    class_path: TensorBoardLogger
    init_args: {save_dir: ., name: tensorboard, version: ""}
