# Fine-tunes a screenshot encoder on records with a text, perhaps a text_pair, and a label.
seed_everything: 0
model:
  class_path: PixelClassifierModule
  init_args:
    pretrained: runs/pixel-mae/model
    lr: 3e-5
data:
  class_path: ScreenshotDataModule
  init_args:
    train: train.jsonl
    val_fraction: 0.1
    batch_size: 32
trainer:
  default_root_dir: runs/pixel-classifier
  max_epochs: 3
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_ratio: 0.06, min_lr: 0}
