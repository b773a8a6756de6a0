"""Imported once by the fork server, so that a new process costs no imports."""

import contextlib

import datasets  # noqa: F401
import matplotlib.backends.backend_agg
import matplotlib.figure  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers

import relit.cli  # noqa: F401

for name in ("BertModel", "BertTokenizer", "GPT2Model", "LlamaModel", "T5Model", "AutoTokenizer"):
    getattr(transformers, name)
with contextlib.suppress(ValueError):  # The first look-up imports every config class.
    transformers.AutoConfig.for_model("bert")
