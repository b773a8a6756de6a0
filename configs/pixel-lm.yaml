# The paper's 380M decoder over screenshots and text; 8 GPUs give its global batch of 256.
seed_everything: 0
model:
  class_path: PixelLMModule
  init_args:
    pretrained: {model_type: relit_pixel_lm}  # The default sizes are the paper's.
    tokenizer: princeton-nlp/Sheared-LLaMA-1.3B  # Llama's 32,000 tokens.
    lr: 1.5e-4
    weight_decay: 0.05
data:
  class_path: ScreenshotDataModule
  init_args:
    train: corpus/
    val_fraction: 0.0005
    batch_size: 32
    num_workers: 4
trainer:
  default_root_dir: runs/pixel-lm
  max_epochs: 16
  precision: 16-mixed
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_steps: 50000, min_lr: 0}
