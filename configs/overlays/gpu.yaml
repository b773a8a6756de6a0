# Overlay for NVIDIA cards from the A100 on. For older ones, add --trainer.precision=16-mixed.
matmul_precision: high  # The products that stay in float32 run in TF32.
data:
  init_args:
    num_workers: 4  # For each card.
trainer:
  precision: bf16-mixed
