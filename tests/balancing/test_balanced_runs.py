"""Real ranks that balance their steps: against a plain loop, and through a restart."""

import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from lightning import Callback, seed_everything

import relit
from relit.datamodules import CausalLMDataModule
from tests.support import processes
from tests.support import tiny_causal as tiny
from tests.support.resuming import SignalAt, run_state
from tests.support.streams import write
from tests.support.toy_module import BeforeStep

RANKS, BATCH_SIZE, ACCUMULATE = 3, 2, 2
GLOBAL_BATCH = RANKS * BATCH_SIZE * ACCUMULATE
RNG = random.Random(0)
# The last step has 2 examples, which leaves a rank idle.
ROWS = [RNG.choices(range(2, 10), k=RNG.randint(2, 16)) for _ in range(4 * GLOBAL_BATCH + 2)]


def rows_of(batch):
    pairs = zip(batch["input_ids"].tolist(), batch["lengths"], strict=True)
    return [] if batch["filler"] else [row[:length] for row, length in pairs]


class Seen(Callback):
    def __init__(self):
        self.rows = defaultdict(list)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.rows["train"].append(rows_of(batch))

    def on_test_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.rows["test"].append(rows_of(batch))


def data(folder, streaming):
    options = {"streaming": streaming, "shard_cache_dir": folder / "shards", "max_length": 16}
    source = folder / "rows.jsonl"
    return CausalLMDataModule(source, source, source, batch_size=BATCH_SIZE, **options)


def flat_gradient(module):
    return torch.cat([weight.grad.flatten() for weight in module.parameters()])


def summed_loss(model, rows):
    """transformers' own, for one row at a time."""
    ids = (torch.tensor([row]) for row in rows)
    return sum(model(input_ids=one, labels=one).loss * (one.numel() - 1) for one in ids)


def train_and_test(folder):
    results = []
    for streaming in (False, True):
        seen, gradients = Seen(), BeforeStep(lambda trainer, module: flat_gradient(module))
        options = {"max_epochs": 1, "accumulate_grad_batches": ACCUMULATE, "limit_val_batches": 0}
        trainer = tiny.trainer(folder / "run", callbacks=[seen, gradients], **options)
        module, source = tiny.module(lr=0.0), data(folder, streaming)
        trainer.fit(module, source)
        (scores,) = trainer.test(module, source, verbose=False)
        results.append((dict(seen.rows), gradients.seen, scores["test_loss"]))
    return results


def busy(by_rank, accumulate):
    tokens = np.array([[sum(map(len, batch)) for batch in batches] for batches in by_rank])
    loads = tokens[:, :-1].reshape(RANKS, -1, accumulate).sum(axis=2)
    return loads.mean(axis=0).sum() / loads.max(axis=0).sum()


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "rows.jsonl", [{"tokens": row} for row in ROWS])
    return tmp_path


@pytest.mark.slow
def test_ranks_have_like_work_and_the_gradients_and_scores_of_a_plain_loop(folder):
    model = tiny.module().model
    loaded, streamed = zip(*processes.run(train_and_test, folder, ranks=RANKS), strict=True)
    for streaming, by_rank in ((False, loaded), (True, streamed)):
        seen, gradients, losses = zip(*by_rank, strict=True)
        alone = data(folder, streaming)
        alone.batch_size = GLOBAL_BATCH
        expected = []
        # With no trainer, each batch is a plain slice of the epoch's order.
        for rows in map(rows_of, alone.train_dataloader()):
            model.zero_grad()
            (summed_loss(model, rows) / sum(len(row) - 1 for row in rows)).backward()
            expected.append(flat_gradient(model))
        assert len(expected) == 5 and min(one.abs().max() for one in expected) > 1e-2
        for actual in gradients:
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
        mean = summed_loss(model, ROWS).item() / sum(len(row) - 1 for row in ROWS)
        assert losses == pytest.approx([mean] * RANKS, rel=1e-5)

        assert busy([rows["train"] for rows in seen], ACCUMULATE) > 0.97
        # Pairs are most even when the longest example goes with the shortest.
        steps = [sorted(ROWS[at : at + 6], key=len) for at in range(0, len(ROWS), 6)]
        best = [[[*step[n : n + 1], *step[5 - n : 6 - n]] for step in steps] for n in range(RANKS)]
        assert busy([rows["test"] for rows in seen], 1) >= busy(best, 1)


def fit(folder, run, streaming, stop_at=None):
    seed_everything(0, verbose=False)
    callbacks = [SignalAt(step=stop_at, rank=1)]
    options = {"max_epochs": 2, "accumulate_grad_batches": ACCUMULATE, "log_every_n_steps": 1}
    trainer = tiny.trainer(folder / run, callbacks=callbacks, **options | {"logger": True})
    relit.fit(trainer, tiny.module(tiny.GPT2, lr=0.01), data(folder, streaming))


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True], ids=["loaded", "streamed"])
def test_a_balanced_run_with_dropout_resumes_to_the_same_bytes(folder, streaming):
    processes.run(fit, folder, "whole", streaming, ranks=2)
    stopped = processes.Job(fit, folder, "broken", streaming, 3, ranks=2).wait()
    assert stopped[0].code == 75, stopped[0].output
    processes.run(fit, folder, "broken", streaming, ranks=2)
    assert run_state(folder / "broken") == run_state(folder / "whole")
