# Train LoRA adapters on a frozen base, in far less memory. It needs the lora extra.
model:
  init_args:
    lr: 2e-4
    lora: {r: 16, lora_alpha: 32, lora_dropout: 0.05, target_modules: all-linear}
