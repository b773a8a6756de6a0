# Fine-tune a language model on text files, one document each.
seed_everything: 0
model:
  class_path: CausalLMModule
  init_args:
    pretrained: distilbert/distilgpt2
    lr: 5e-5
    generation: {do_sample: true, top_p: 0.95, max_new_tokens: 64}
data:
  class_path: CausalLMDataModule
  init_args:
    format: documents
    train: wiki.train.raw
    val: wiki.valid.raw
    test: wiki.test.raw
    max_length: 1024
    batch_size: 4
trainer:
  default_root_dir: runs/causal-lm
  max_epochs: 3
  accumulate_grad_batches: 2
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_ratio: 0.03, min_lr: 5e-6}
