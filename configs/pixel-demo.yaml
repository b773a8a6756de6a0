# A tiny screenshot model learns from Python's own documentation, in minutes and with no download.
seed_everything: 0
model:
  class_path: PixelMAEModule
  init_args:
    pretrained:
      model_type: relit_pixel_mae
      image_width: 144
      patch_size: 8  # A quarter of the paper's, so that a glyph's other half is in sight.
      num_channels: 1
      hidden_size: 64
      num_hidden_layers: 2
      num_attention_heads: 4
      intermediate_size: 128
      decoder_hidden_size: 64
      decoder_num_hidden_layers: 1
      decoder_num_attention_heads: 4
      decoder_intermediate_size: 128
      text_hidden_size: 64
      text_num_hidden_layers: 1
      text_num_attention_heads: 4
      text_intermediate_size: 128
      text_max_positions: 32
      hidden_dropout_prob: 0.0
      attention_probs_dropout_prob: 0.0
    tokenizer: bytes
    lr: 3e-3
    mae_weight: 8
data:
  class_path: ScreenshotDataModule
  init_args:
    train: pydoc:topics
    val_fraction: 0.01
    batch_size: 16
    max_length: 16
    rendering: {prefix: ""}
    text_mask_ratio: 0.0
    patch_mask_ratio: 0.2
    span_weights: [1]
trainer:
  default_root_dir: runs/pixel-demo
  max_epochs: 2
  val_check_interval: 0.5
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_steps: 50, min_lr: 1e-4}
    - class_path: ImageLogger
      init_args: {num_examples: 8}
