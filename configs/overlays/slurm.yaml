# Overlay for one node or many: deterministic kernels, so that GPUs resume byte for byte too.
trainer:
  deterministic: true
  # `callbacks+` adds to the recipe's list; `callbacks` would replace it.
  callbacks+:
    - class_path: Requeue
      init_args: {signal: SIGUSR1, every_n_minutes: 15}
