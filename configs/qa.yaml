# Extractive question answering on SQuAD files.
seed_everything: 0
model:
  class_path: QAModule
  init_args:
    pretrained: distilbert/distilbert-base-uncased
    lr: 5e-5
data:
  class_path: QADataModule
  init_args:
    train: train-v1.1.json
    val_fraction: 0.05
    test: dev-v1.1.json
    batch_size: 16
trainer:
  default_root_dir: runs/qa
  max_epochs: 2
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_steps: 100, min_lr: 1e-5}
