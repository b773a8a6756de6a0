# Question answering on the small bundled sample, in about a minute on a CPU.
seed_everything: 0
model:
  class_path: QAModule
  init_args:
    pretrained: sentence-transformers/all-MiniLM-L6-v2
    lr: 2e-4
data:
  class_path: QADataModule
  init_args:
    train: configs/samples/qa-train.json
    val_fraction: 0.125
    test: configs/samples/qa-test.json
    batch_size: 8
trainer:
  default_root_dir: runs/qa-demo
  max_epochs: 8
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_ratio: 0.1, min_lr: 2e-5}
