# Learn from a folder of MIDI files, then continue the held-out pieces. Needs the music extra.
seed_everything: 0
model:
  class_path: CausalLMModule
  init_args:
    # The data decides vocab_size.
    pretrained: {model_type: gpt2, n_layer: 12, n_embd: 768, n_head: 12, n_positions: 512}
    lr: 1e-4
    weight_decay: 0.01
    generation: {do_sample: true, top_k: 15, top_p: 0.95, max_new_tokens: 512}
data:
  class_path: CausalLMDataModule
  init_args:
    format: midi
    train: midi
    val_fraction: 0.15
    test_fraction: 0.15
    midi: {tokenization: TSD}
    max_length: 512
    prompt_length: 384
    batch_size: 16
trainer:
  default_root_dir: runs/music
  max_epochs: 20
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_ratio: 0.05, min_lr: 1e-6}
