# Overlay for a model that is too large for one device: each rank holds a share of it.
trainer:
  strategy:
    class_path: relit.strategies.ShardedStrategy
    init_args:
      within_nodes: false  # With true, every node has a whole copy, and only gradients cross nodes.
