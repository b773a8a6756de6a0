# Overlay: keep the checkpoint with the lowest validation loss, and test and export that one.
load_best: true
trainer:
  callbacks+:
    - class_path: ModelCheckpoint
      init_args: {monitor: eval_loss, filename: "best-{step}"}
