# The tutorial's classifier, on a small bundled sample, in under a minute on a CPU.
# The sample's help-desk messages are model-written and model-labelled, and are no benchmark.
seed_everything: 0
model:
  class_path: TextClassifierModule
  init_args:
    pretrained: sentence-transformers/all-MiniLM-L6-v2
    lr: 1e-4
data:
  class_path: TextClassifierDataModule
  init_args:
    train: configs/samples/tickets.csv
    columns: {text: message, label: team}
    val_fraction: 0.2
    test_fraction: 0.2
    batch_size: 8
trainer:
  default_root_dir: runs/first
  max_epochs: 6
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_ratio: 0.1, min_lr: 0}
