"""Small trainings that must come out the same in one process and on any layout of sharded ranks."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from lightning import Callback, LightningModule
from torch import nn
from torch.utils.data import DataLoader

from relit.callbacks import FreezeBackbone, FreezeEmbeddings, GradNormLogger, Requeue
from relit.datamodules import CausalLMDataModule, Seq2SeqDataModule
from relit.lit_modules import CausalLMModule, Seq2SeqModule
from relit.metrics import ChrF
from relit.models.packing import token_losses
from relit.models.packing.decoders import UnpaddedDecoder
from relit.run.store.tensors import is_sharded, local
from relit.runtime import ranks
from relit.strategies import ShardedStrategy
from tests.support import processes, streams, tiny_causal, tiny_lora, tiny_seq2seq
from tests.support.toy_module import quiet_trainer

GLOBAL_BATCH = 24
# The last step has one example, so that every rank but one is idle.
TEXTS = [{"text": text} for text in tiny_causal.texts(2 * GLOBAL_BATCH + 1)]
# Adam would turn a gradient's rounding, where it is nearly zero, into a whole step.
SGD = {"lr": 0.2, "weight_decay": 0.1, "optimizer": partial(torch.optim.SGD, momentum=0.5)}
LLAMA = tiny_causal.LLAMA | {"num_hidden_layers": 2, "tie_word_embeddings": True}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
# The few longest rows get other frequencies, so a rank that has one calls the network twice.
_LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 13, "rope_theta": 100.0}
_LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 2.0}
BASES = {"llama": LLAMA, "mixtral": MIXTRAL}


def prepare(folder):
    for name, config in BASES.items():
        tiny_lora.save_base(folder / name, config)
    for number in range(3):
        streams.write(folder / "stream" / f"{number}.jsonl", TEXTS[number::3])


def causal(folder, network="llama", train=TEXTS, data=(), **options):
    source = str(folder / network) if isinstance(network, str) else network
    module = CausalLMModule(source, tokenizer=tiny_causal.tokenizer(), **SGD | options)
    return module, partial(CausalLMDataModule, train, val=TEXTS[:5], **dict(data))


def by_length(folder):
    """As for a network that padding disturbs: it is called once for each length."""
    module, data = causal(folder)
    module._runner(UnpaddedDecoder).strategy = "equal"
    return module, data


def seq2seq(folder, kind, **options):
    network, pairs = tiny_seq2seq.network(kind).train(), tiny_seq2seq.pairs(len(TEXTS))
    options = SGD | {"lr": 0.01, "scorers": ["chrf"]} | options
    module = Seq2SeqModule(network, tokenizer=tiny_seq2seq.tokenizer(kind), **options)
    return module, partial(Seq2SeqDataModule, pairs, val=pairs[:5], max_target_length=10)


class Block(nn.Module):
    """Only one example of the first step reaches `rare`, and none reaches `spare`."""

    def __init__(self):
        super().__init__()
        self.always, self.rare, self.spare = (nn.Linear(5, 5) for _ in range(3))

    def forward(self, hidden, is_rare):
        hidden = self.always(hidden).tanh()
        return hidden + self.rare(hidden) * is_rare[:, None] if is_rare.any() else hidden


class Own(LightningModule):
    """A user's module that knows nothing of relit. Its head has fewer rows than there are ranks."""

    _no_split_modules = ("Block",)

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(48, 5), nn.Linear(5, 1)
        self.blocks = nn.ModuleList([Block(), Block()])

    def loss(self, batch):
        hidden = self.embedding(batch)
        for block in self.blocks:
            hidden = block(hidden, batch == 1)
        return (self.head(hidden).squeeze(1) - batch.float().sin()).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("eval_loss", self.loss(batch), sync_dist=True)

    def _loader(self):
        size = GLOBAL_BATCH // 2 // ranks.world_size()
        return DataLoader(torch.arange(48)[ranks.rank() :: ranks.world_size()], batch_size=size)

    def train_dataloader(self):
        return self._loader()

    def val_dataloader(self):
        return self._loader()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, weight_decay=0.5, eps=1e-3)


class SpoilsOneShard(Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if trainer.global_step == 1 and trainer.global_rank == trainer.world_size - 1:
            local(pl_module.model.lm_head.weight.grad)[-1, 0] = torch.inf


class ThawsLate(Callback):
    """As Lightning's `BaseFinetuning` does, it freezes a layer before that is sharded."""

    def setup(self, trainer, pl_module, stage):
        pl_module.blocks[1].requires_grad_(False)

    def on_train_batch_start(self, trainer, pl_module, *_):
        pl_module.blocks[1].requires_grad_(trainer.global_step > 0)


class FirstNorms(GradNormLogger):
    """Logging takes much of a tiny step's time, and only the first step's norms are compared."""

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if trainer.global_step == 0:
            super().on_before_optimizer_step(trainer, pl_module, optimizer)


def _case(build, *callbacks, precision="32-true", **options):
    """The options are the builder's, and each callback is given as a function that makes it."""
    return SimpleNamespace(
        build=partial(build, **options), callbacks=callbacks, precision=precision
    )


_PROMPTS = {"data": {"prompt_length": 2}, "continuation_metrics": {"chrf": ChrF()}}
_LORA = {"lora": tiny_lora.LORA, "activation_checkpointing": True}
_FUSED = {"lr": 0.01, "optimizer": partial(torch.optim.AdamW, eps=1e-3, fused=True)}
CASES = {
    "adamw": _case(causal, **_FUSED),
    "from scratch, sampling": _case(
        causal,
        network=tiny_causal.GPT2 | tiny_causal.NO_DROPOUT,
        generation={"max_new_tokens": 6, "do_sample": True},
        **_PROMPTS,
    ),
    "loss only": _case(causal, prediction_loss_only=True, **_PROMPTS),
    "unpacked": _case(causal, packing=False),
    "compiled": _case(causal, compile=True),
    "cannot pack": _case(causal, network=LLAMA | {"model_type": "gemma2", "head_dim": 8}),
    "unequal calls": _case(causal, network=LLAMA | {"rope_parameters": _LONG_ROPE}),
    "equal lengths": _case(by_length),
    "experts": _case(causal, network="mixtral"),
    "lora": _case(causal, **_LORA),
    "frozen": _case(
        causal, partial(FreezeBackbone, "model.layers.1", 0.3), partial(FreezeEmbeddings, 0.6)
    ),
    "skipped step": _case(causal, Requeue, SpoilsOneShard),
    "skipped fused step": _case(causal, Requeue, SpoilsOneShard, **_FUSED),
    "stream": _case(
        lambda folder: causal(folder, train=str(folder / "stream"), data={"streaming": True})
    ),
    "t5 with beams": _case(seq2seq, kind="t5", generation={"num_beams": 2}),
    "bart": _case(seq2seq, kind="bart", activation_checkpointing=True),
    "own module": _case(lambda folder: (Own(), None)),
    "bf16-mixed": _case(causal, precision="bf16-mixed", activation_checkpointing=True),
    "bf16 thawing": _case(lambda folder: (Own(), None), ThawsLate, precision="bf16-mixed"),
    "bf16-true": _case(causal, precision="bf16-true"),
    "bf16 lora": _case(causal, precision="bf16-mixed", **_LORA),
}


def gathered_weights(module):
    return {
        name: (weight.full_tensor() if is_sharded(weight) else weight).detach().float().clone()
        for name, weight in module.named_parameters()
    }


class Record(Callback):
    def __init__(self):
        self.norms = {}

    def on_train_start(self, trainer, pl_module):
        self.start = gathered_weights(pl_module)

    def on_train_batch_end(self, trainer, *_):
        logged = trainer.callback_metrics.items() if trainer.global_step == 1 else ()
        self.norms |= {name: float(value) for name, value in logged if "grad_norm" in name}


def train(name, folder, within_nodes=False):
    case, record, layout = CASES[name], Record(), processes.layout()
    world_size = layout["devices"] * layout["num_nodes"]
    if world_size > 1:
        layout["strategy"] = ShardedStrategy(within_nodes=within_nodes)
    run = folder / f"{name} {world_size} {within_nodes}"
    trainer = quiet_trainer(
        *(make() for make in case.callbacks),
        FirstNorms(),
        record,
        **layout,
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=2.0,
        precision=case.precision,
        log_every_n_steps=1,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        default_root_dir=run,
    )
    torch.manual_seed(0)
    with trainer.strategy.tensor_init_context():
        module, data = case.build(folder)
    data = data and data(batch_size=GLOBAL_BATCH // 2 // world_size, cache_dir=folder / "cache")
    # A chunk of the loss then has 5 tokens, and the ranks have different numbers of chunks.
    chunks = mock.patch.multiple(token_losses, _CPU_CHUNK_LOGITS=0, _MIN_CHUNK_TOKENS=5)
    # It traces forward and backward as usual, but needs no C++ compiler.
    with chunks, mock.patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        trainer.fit(module, data)
    scores = {k: float(v) for k, v in trainer.callback_metrics.items() if k.startswith("eval_")}
    texts = run / "eval/predictions.jsonl"
    return SimpleNamespace(
        start=record.start,
        update={k: v - record.start[k] for k, v in gathered_weights(module).items()},
        norms=record.norms,
        scores={k: v for k, v in scores.items() if not k.endswith(("runtime", "per_second"))},
        texts=texts.read_text() if trainer.is_global_zero and texts.exists() else None,
        held=sum(local(weight).numel() for weight in module.parameters()),
    )


def train_all(cases, folder):
    return [train(name, folder, within_nodes) for name, within_nodes in cases]
