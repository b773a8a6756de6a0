# Classes or a score for records with a text, perhaps a text_pair, and a label.
seed_everything: 0
model:
  class_path: TextClassifierModule
  init_args:
    pretrained: distilbert/distilbert-base-uncased
    lr: 3e-5
data:
  class_path: TextClassifierDataModule
  init_args:
    train: train.jsonl
    val_fraction: 0.1
    batch_size: 32
trainer:
  default_root_dir: runs/text-classifier
  max_epochs: 3
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_ratio: 0.06, min_lr: 0}
