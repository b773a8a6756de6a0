# Predict the next node of Python syntax trees, from scratch, on any folder of source files.
# For the standard library, add
#   --data.train "$(python -c 'import os; print(os.path.dirname(os.__file__))')/*.py"
seed_everything: 0
model:
  class_path: CausalLMModule
  init_args:
    # The data decides vocab_size.
    pretrained:
      model_type: gpt2
      n_layer: 6
      n_embd: 300
      n_head: 6
      n_positions: 1000
      position_embedding: false
      # These two let torch use its fused kernels.
      activation_function: gelu_pytorch_tanh
      attn_pdrop: 0.0
    lr: 5e-5
data:
  class_path: CausalLMDataModule
  init_args:
    format: python
    train: src
    val_fraction: 0.05
    test_fraction: 0.1
    vocabulary_size: 100000
    max_length: 1000
    stride: 500
    batch_size: 4
trainer:
  default_root_dir: runs/code
  max_epochs: 3
  accumulate_grad_batches: 8
  gradient_clip_val: 1.0
