"""Imported once by the fork server, so that a new process costs no imports."""

import gc

import datasets  # noqa: F401
import matplotlib.backends.backend_agg
import matplotlib.figure  # noqa: F401
import rouge_score.rouge_scorer  # noqa: F401
import sacrebleu  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp  # noqa: F401
import transformers

import relit.cli  # noqa: F401
from relit.datamodules import *  # noqa: F403
from relit.lit_modules import *  # noqa: F403
from tests.support.curves import skip_drawing

skip_drawing()
for name in ("BertModel", "BertTokenizer", "GPT2Model", "LlamaModel", "T5Model", "AutoTokenizer"):
    getattr(transformers, name)
gc.freeze()  # Otherwise each child's first collection copies the whole heap.
