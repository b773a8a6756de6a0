"""LoRA: adding adapters to a network, the frozen base beneath them, and their files."""
