"""Peak memory of generating evaluation at one size and at ten times that.

    python benchmarks/seq2seq_memory.py train.en.gz train.de.gz

The model is a narrow, untrained T5 with t5-small's vocabulary, so that logits would dominate.
"""

import argparse
import gzip
import resource
import tempfile
from itertools import islice

from lightning import Trainer

from relit.datamodules import Seq2SeqDataModule
from relit.lit_modules import Seq2SeqModule

CONFIG = {"model_type": "t5", "vocab_size": 32128, "d_model": 16, "d_ff": 32, "num_layers": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources")
    parser.add_argument("targets")
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    with (
        gzip.open(options.sources, "rt", encoding="utf-8") as sources,
        gzip.open(options.targets, "rt", encoding="utf-8") as targets,
    ):
        pairs = islice(zip(sources, targets, strict=True), 10 * options.count)
        records = [{"source": source.strip(), "target": target.strip()} for source, target in pairs]
    module = Seq2SeqModule(
        CONFIG | {"decoder_start_token_id": 0},
        tokenizer="google-t5/t5-small",
        generation={"max_new_tokens": 8},
    )
    for count in (options.count, 10 * options.count):
        with tempfile.TemporaryDirectory() as folder:
            data = Seq2SeqDataModule(test=records[:count], cache_dir=folder)
            trainer = Trainer(
                accelerator="cpu", logger=False, enable_progress_bar=False, default_root_dir=folder
            )
            trainer.test(module, data, verbose=False)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.
        encoded = module.tokenizer([record["target"] for record in records[:count]])
        logits = 4 * CONFIG["vocab_size"] * sum(map(len, encoded["input_ids"]))
        print(f"{count} pairs: peak {peak / 1e6:.0f} MB; their logits are {logits / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
