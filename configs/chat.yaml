# Fine-tune a chat model on records with messages, conversations, or a prompt and a completion.
seed_everything: 0
model:
  class_path: CausalLMModule
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    lr: 2e-5
    generation: {max_new_tokens: 512}
data:
  class_path: ChatDataModule
  init_args:
    train: chats.jsonl
    val_fraction: 0.05
    batch_size: 4
trainer:
  default_root_dir: runs/chat
  max_epochs: 2
  accumulate_grad_batches: 4
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_ratio: 0.03, min_lr: 2e-6}
