"""`seed` decides the order and `split_seed` the split, and a run says which it has."""

import pytest
from lightning import seed_everything

import relit
from relit import RelitError
from relit.datamodules import BaseDataModule, QADataModule
from tests.support import tiny_qa
from tests.support.own_module import Noisy, Regressor
from tests.support.resuming import SignalAt
from tests.support.streams import Ids, ids, stream, write, write_ids
from tests.support.toy_module import quiet_trainer


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_the_split_follows_split_seed_and_the_order_follows_seed(tmp_path, streaming, grouped):
    options = {"streaming": streaming, "val_fraction": 0.3, "task": Ids}
    if grouped:
        write(tmp_path / "data/a.jsonl", tiny_qa.questions(40, longest=30))
        options |= {"task": QADataModule, "tokenizer": tiny_qa.tokenizer()}
    else:
        write_ids(tmp_path / "data", [10] * 4)

    def drawn(**seeds):
        data = stream(tmp_path / "data", tmp_path, **options, **seeds)
        val = ids(data.val_dataloader(), "context" if grouped else "id")
        return val, repr(
            [batch["input_ids" if grouped else "id"] for batch in data._loader("train")]
        )

    (val, order), (same_val, other_order) = drawn(seed=3), drawn(seed=4, split_seed=3)
    assert val == same_val != drawn(seed=4)[0] and order != other_order
    assert drawn(seed=3, split_seed=3) == (val, order)


def test_a_run_prints_its_seeds_and_refuses_a_change_of_either(tmp_path, caplog):
    def fit(*callbacks, **seeds):
        seed_everything(7, verbose=False)
        trainer = quiet_trainer(*callbacks, default_root_dir=tmp_path, max_epochs=1)
        data = BaseDataModule(Noisy(10), val_fraction=0.2, batch_size=2, **seeds)
        relit.fit(trainer, Regressor(), data)

    with pytest.raises(SystemExit):
        fit(SignalAt(step=2), seed=1)
    assert (
        "seeds: seed_everything 7 (new weights, dropout), data.seed 1 (order, masks), "
        "data.split_seed 1 (held-out records)"
    ) in caplog.text
    for _ in ("stopped", "finished"):
        for seeds in ({"seed": 1, "split_seed": 2}, {"seed": 2, "split_seed": 1}):
            with pytest.raises(RelitError, match=r"data.seed was 1 and is now '\d with split_seed"):
                fit(**seeds)
        fit(seed=1, split_seed=1)
