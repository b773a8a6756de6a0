# Teaches a trained Llama to read screenshots; 8 GPUs give the paper's global batch of 256.
seed_everything: 0
model:
  class_path: PixelLMModule
  init_args:
    pretrained: princeton-nlp/Sheared-LLaMA-1.3B  # Or, smaller, HuggingFaceTB/SmolLM2-135M.
    lr: 1e-4
    weight_decay: 0.0
data:
  class_path: ScreenshotDataModule
  init_args:
    train: corpus/
    val_fraction: 0.0005
    batch_size: 8
    num_workers: 4
trainer:
  default_root_dir: runs/pixel-lm-continued
  max_steps: 50000
  accumulate_grad_batches: 4
  precision: bf16-mixed
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_steps: 2000, min_lr: 0}
