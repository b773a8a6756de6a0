"""One LightningModule per task."""

from relit.lit_modules.qa import QAModule

__all__ = ["QAModule"]
