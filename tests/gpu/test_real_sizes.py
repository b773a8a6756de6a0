"""The promises at real sizes on a real card; on the pretend one, the same tests run tiny."""

import contextlib
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning import Trainer, seed_everything

import relit
from relit.callbacks.resume import preemption
from relit.strategies import ShardedStrategy
from tests.gpu.watching import FirstStep, UnloggedStep, gradients_of, relative_error
from tests.gpu.workloads import WORKLOADS
from tests.support import card, processes
from tests.support.resuming import SignalAt, metric_rows, run_state

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
QUIET = dict.fromkeys(
    ("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)
ONE_CARD = {"accelerator": "cuda", "devices": 1}
# Float32 sums in another order, through some dozens of layers.
ROUNDING = 2e-3


def trainer_options(options):
    """Each trainer needs a strategy of its own."""
    is_sharded = options.get("strategy") == "sharded"
    return QUIET | options | ({"strategy": ShardedStrategy()} if is_sharded else {})


def one_at_a_time(work, network, records, device, dtype=None):
    """The gradient of the whole batch's mean loss, from transformers' own loss on each example."""
    network.to(device).eval()
    examples = [work.example(record) for record in records]
    total = sum(map(work.targets_in, examples))
    for example in examples:
        inputs = {name: torch.tensor([value], device=device) for name, value in example.items()}
        with torch.autocast("cuda", dtype) if dtype else contextlib.nullcontext():
            loss = network(**inputs).loss
        # Scaled up, or float16 gradients would underflow.
        (loss * 64 * work.targets_in(example) / total).backward()
    return {name: gradient / 64 for name, gradient in gradients_of(network).items()}


def relits_gradient(work, network, records, folder, **options):
    """Of one step that takes all the records, in micro-batches of three."""
    first = FirstStep()
    module = work.module(network, optimizer=torch.optim.SGD)  # It has no state to hold.
    steps = {"max_steps": 1, "accumulate_grad_batches": 3, "logger": False}
    trainer = Trainer(
        default_root_dir=folder, callbacks=[first], **steps | trainer_options(options)
    )
    trainer.fit(module, work.data(records, batch_size=3))
    return first.gradients


def gradient_errors(name, folder):
    work = WORKLOADS[name]()
    records, half = work.records(8), torch.bfloat16 if card.IS_RECENT else torch.float16
    expected = one_at_a_time(work, work.network(), records, "cuda")
    errors = {}
    for who, compute in {
        "stock": lambda net: one_at_a_time(work, net, records, "cuda", half),
        "float32": lambda net: relits_gradient(work, net, records, folder, **ONE_CARD),
        "16-bit": lambda net: relits_gradient(
            work, net, records, folder, precision=card.HALF, **ONE_CARD
        ),
    }.items():
        card.free_memory()
        errors[who] = relative_error(compute(work.network()), expected)
    return errors


@pytest.mark.parametrize("name", WORKLOADS)
def test_gradients_equal_those_of_each_example_alone(name, on_card, tmp_path):
    errors = on_card(gradient_errors, name, tmp_path)
    print(f"relative errors: {errors}")
    assert errors["float32"] < ROUNDING
    # In 16 bits nothing is exact, so the measure is how far the stock model itself is off.
    assert errors["16-bit"] < 3 * errors["stock"] + ROUNDING


def watched_step(name, folder):
    work, step = WORKLOADS[name](), UnloggedStep()
    torch.set_float32_matmul_precision("high")
    trainer = Trainer(
        default_root_dir=folder,
        precision=card.HALF,
        max_steps=3,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        callbacks=[step],
        **ONE_CARD | QUIET,
    )
    # The whole batch size, as some kernels change their method with the number of tokens.
    size = work.batch_size if card.IS_REAL else 2
    data = work.data(work.records(6 * size), batch_size=size)
    relit.fit(trainer, work.module(work.network(shallow=True)), data)
    return step.waits, step.attention


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_step_takes_the_fast_path_and_never_waits(name, on_card, tmp_path):
    waits, attention = on_card(watched_step, name, tmp_path)
    shutil.rmtree(tmp_path)
    assert attention
    # The variable-length kernel takes no position bias, which T5's self-attention has.
    assert ("padded" in attention) == (name == "t5-base" or not card.IS_RECENT)
    assert [place for place in waits if card.IS_RECENT or "grad_scaler" not in place] == []


def fit(work, folder, callbacks=(), **options):
    """Four steps with dropout, and a validation after each two."""
    seed_everything(0, verbose=False)
    trainer = Trainer(
        default_root_dir=folder,
        deterministic=True,
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        log_every_n_steps=2,
        callbacks=list(callbacks),
        **trainer_options(options),
    )
    size = 8 if card.IS_REAL else 2
    train, val = work.records(4 * size * trainer.world_size - 1), work.records(3, seed=1)
    data = work.data(train, val, batch_size=size, num_workers=2 if card.IS_REAL else 0)
    relit.fit(trainer, work.module(work.network(shallow=True)), data)


def whole_and_resumed(name, folder, options):
    work = WORKLOADS[name]()
    fit(work, folder / "whole", **options)
    with pytest.raises(SystemExit):
        fit(work, folder / "resumed", [SignalAt(step=1)], **options)
    fit(work, folder / "resumed", **options)


def check_same_bytes(folder):
    whole, resumed = run_state(folder / "whole"), run_state(folder / "resumed")
    assert [row["step"] for row in metric_rows(folder / "whole")] == ["2", "4"]
    shutil.rmtree(folder)  # pytest would keep some gigabytes.
    assert resumed == whole


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_resumed_run_ends_on_the_same_bytes(name, on_card, tmp_path):
    on_card(whole_and_resumed, name, tmp_path, ONE_CARD | {"precision": card.HALF})
    check_same_bytes(tmp_path)


def one_rank(name, folder, ranks, strategy):
    layout = {"accelerator": "cuda" if card.IS_REAL else "cpu", "devices": ranks}
    layout["strategy"] = strategy
    work = WORKLOADS[name]()
    # The last micro-batch has one example, so all ranks but the first run a filler.
    records = work.records(6 * ranks + 1)
    found = relits_gradient(work, work.network(shallow=True), records, folder, **layout)
    expected = one_at_a_time(work, work.network(shallow=True), records, layout["accelerator"])
    # Beside NCCL, ranks agree on signals in a group of their own. CPU ranks are made to do so too.
    beside_nccl = mock.Mock(wraps=dist, ReduceOp=dist.ReduceOp, get_backend=lambda: "nccl")
    with mock.patch.object(preemption, "dist", beside_nccl):
        whole_and_resumed(name, folder, layout | {"precision": card.HALF if card.IS_REAL else 32})
    assert beside_nccl.new_group.called == (ranks > 1)
    return dist.get_backend(), relative_error(found, expected)


@pytest.mark.parametrize(("name", "strategy"), [("bert-base-qa", "ddp"), ("llama-1b", "sharded")])
def test_as_many_ranks_as_cards_keep_the_promises(name, strategy, tmp_path):
    """The pretend GPU has no collectives, so without a card two CPU ranks stand in, over Gloo."""
    ranks = torch.cuda.device_count() if card.IS_REAL else 2
    on_this_node = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    job = processes.Job(
        one_rank, name, tmp_path, ranks, strategy, ranks=ranks, env=on_this_node, fresh=card.IS_REAL
    )
    # Soon enough that a hang leaves time for the benchmark.
    outcomes = job.wait(150) if card.IS_REAL else job.wait()
    assert all(one.code == 0 for one in outcomes), "\n".join(one.output for one in outcomes)
    for backend, error in (one.value for one in outcomes):
        assert backend == ("nccl" if card.IS_REAL else "gloo")
        assert error < ROUNDING
    check_same_bytes(tmp_path)
