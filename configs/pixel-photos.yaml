# Masked reconstruction of a folder of photos, continued from ViT-MAE and exported as one.
seed_everything: 0
model:
  class_path: PixelMAEModule
  init_args:
    pretrained: facebook/vit-mae-base
    lr: 5e-5
    weight_decay: 0.05
data:
  class_path: ImageDataModule
  init_args:
    train: photos/
    val_fraction: 0.1
    batch_size: 64
    num_workers: 4
trainer:
  default_root_dir: runs/pixel-photos
  max_epochs: 20
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_ratio: 0.05, min_lr: 1e-6}
