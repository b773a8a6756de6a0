"""Next-token prediction, for text, code, music and conversations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from relit.models import loading
from relit.models.causal import build_decoder, fit_to_vocabulary
from relit.models.generation import checked_settings, overridden
from relit.models.packing.decoders import UnpaddedDecoder
from relit.models.packing.token_losses import ScoredTokens
from relit.models.tokenizer_state import tokens_beyond
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.runtime.seeds import derive
from relit.tasks.batches import CausalLMBatch
from relit.tasks.chat_format import CHAT_FORMAT, ChatFormat
from relit.tasks.handshake import DataInfo, ModelInfo
from relit.tasks.targets import lengths_and_targets
from relit.tasks.vocabulary import origin_of, prompt_ids

from .core.answering import chat_prompts, stop_ids
from .core.continuation import Continuation, batch_prompts, output_files, report_cuts, write
from .core.evaluation import Evaluated, Summary, perplexity, scores
from .core.language_model import LanguageModule
from .core.losses import Term, check_label_smoothing
from .core.optimizer import OptimizerFactory

_MRR_CUTOFF = 10


@dataclass
class _Output:
    # [2, scored tokens]: the model's first choices above the targets.
    tokens: np.ndarray | None = None
    continuation: Continuation | None = None


class CausalLMModule(LanguageModule):
    """Predicts each token from those before it, continues prompts, and answers in chat.

    It logs `loss`, and in evaluation also `perplexity`, `accuracy` and `mrr`. It writes
    continuations and answers to `predictions.jsonl`.

    Args:
        pretrained: A hub name or folder; a config, to start from scratch; or a ready network.
            A GPT-2 config may say `position_embedding: false`.
        lr: The peak learning rate.
        weight_decay: Applied to all but biases and normalisation weights.
        optimizer: Any torch optimiser; AdamW by default. It is given `lr` and `weight_decay`.
        tokenizer: A name, folder or tokenizer; the one beside `pretrained` by default.
        added_tokens: Tokens to add to the tokenizer. The embeddings grow to hold them.
        label_smoothing: The share of each target that is spread over the vocabulary.
        generation: Settings of transformers' `generate`, for continuing prompts; by default,
            those that the model was exported with.
        metrics: More metrics by name, each updated with (predicted ids, target ids): [tokens].
        continuation_metrics: Metrics updated with (continuations, lists of references).
            They need the DataModule's `prompt_length`; in chat they score each last answer.
        prediction_loss_only: Validate and test by the next token alone, without generating.
        packing: Compute real tokens only. If off, or not possible, sorted sub-batches are used.
        compile: Compile the network's layers with torch.compile.
        lora: Train LoRA adapters on a frozen base. It holds settings of peft's `LoraConfig`.
        activation_checkpointing: Save memory by computing each layer again in backward.

    Raises:
        RelitError: If `pretrained` is no decoder, or `generation` has an unknown setting.
    """

    def __init__(
        self,
        pretrained: loading.Pretrained,
        lr: float = 5e-5,
        weight_decay: float = 0.0,
        optimizer: OptimizerFactory | None = None,
        *,
        tokenizer: loading.TokenizerSource | None = None,
        added_tokens: list[str] | None = None,
        label_smoothing: float = 0.0,
        generation: dict[str, Any] | None = None,
        metrics: dict[str, Metric] | None = None,
        continuation_metrics: dict[str, Metric] | None = None,
        prediction_loss_only: bool = False,
        packing: bool = True,
        compile: bool = False,
        lora: dict[str, Any] | None = None,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__(
            lr,
            weight_decay,
            optimizer,
            packing=packing,
            compile=compile,
            lora=lora,
            activation_checkpointing=activation_checkpointing,
        )
        check_label_smoothing(label_smoothing)
        self.label_smoothing = label_smoothing
        self.prediction_loss_only = prediction_loss_only
        self._metrics = metrics or {}
        self._continuation_metrics = {} if prediction_loss_only else continuation_metrics or {}
        self.load_network(pretrained, build_decoder, tokenizer=tokenizer, added_tokens=added_tokens)
        options = self._task_options({"generation": None}, generation=generation)
        self.generation = checked_settings(options["generation"])

    def generate(
        self, texts: Sequence[str], *, batch_size: int = 16, seed: int = 0, **settings: Any
    ) -> list[str]:
        """Continue each text. The results hold the continuations only.

        Args:
            texts: The prompts.
            batch_size: Prompts at a time. It does not affect the result.
            seed: With a text's position, decides its sampling.
            **settings: Any of transformers' `generate`. They beat the module's `generation`.
        """
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise RelitError("generate takes a list of texts, such as generate(['Once upon'])")
        tokenizer = self._usable_tokenizer(may_be_larger=True)
        ids = prompt_ids(tokenizer, list(texts)) if len(texts) else []
        prompts = [Continuation(prompt, derive(seed, at)) for at, prompt in enumerate(ids)]
        settings = overridden(self.generation, checked_settings(settings))
        return self._written(prompts, settings, batch_size, "generate")

    def chat(
        self,
        messages: Sequence[Any],
        *,
        tools: Sequence[dict[str, Any]] | None = None,
        batch_size: int = 16,
        seed: int = 0,
        **settings: Any,
    ) -> Any:
        """The assistant's next turn as a text; for a list of conversations, a list of texts.

        Args:
            messages: A conversation, as in [{"role": "user", "content": "Hello"}], or a list.
            tools: JSON schemas of the functions that the model may call.
            batch_size: Conversations at a time. It does not affect the result.
            seed: With a conversation's position, decides its sampling.
            **settings: Any of transformers' `generate`. They beat the module's `generation`.
        """
        is_list = isinstance(messages, list | tuple)
        are_many = is_list and all(isinstance(one, list | tuple) for one in messages)
        trained = self._decided(CHAT_FORMAT) or {}
        form = ChatFormat(self._usable_tokenizer(may_be_larger=True), trained.get("variables"))
        prompts = chat_prompts(form, messages if are_many else [messages], tools, seed)
        settings = overridden(self.generation, checked_settings(settings))
        settings = self._stopping_at(form.end_of_turn_id, settings)
        answers = self._written(prompts, settings, batch_size, "chat")
        return answers if are_many else answers[0]

    def _stopping_at(self, end_of_turn: int, settings: dict[str, Any]) -> dict[str, Any]:
        ends = stop_ids(self.model, settings, self.tokenizer, end_of_turn)
        return settings | {"eos_token_id": ends}

    def _written(
        self, prompts: list[Continuation], settings: dict[str, Any], batch_size: int, caller: str
    ) -> list[str]:
        if batch_size < 1:
            raise RelitError(f"batch_size must be at least 1, not {batch_size}")
        size = self.model_info().vocab_size
        if size is not None and any(token >= size for one in prompts for token in one.prompt):
            raise RelitError(tokens_beyond(self.tokenizer, size))
        for start in range(0, len(prompts), batch_size):
            write(self.model, prompts[start : start + batch_size], settings, self.tokenizer)
        report_cuts(self.model, prompts, caller)
        return [one.text(self.tokenizer) for one in prompts]

    # The handshake, and a vocabulary that the data builds.

    def model_info(self) -> ModelInfo:
        predicting = self._trainer is not None and self._trainer.state.fn == "predict"
        needs_prompts = bool(self._continuation_metrics) and not predicting
        return replace(super().model_info(), task={"needs_prompts": needs_prompts})

    def use_data_info(self, info: DataInfo) -> None:
        if self.tokenizer is None and origin_of(info.tokenizer) is not None:
            fit_to_vocabulary(self.model, info.tokenizer)
        super().use_data_info(info)
        own = getattr(self.model, "generation_config", None)
        if own is not None and (chat := info.task.get(CHAT_FORMAT)):
            # The export then stops at the end of a turn under plain transformers too.
            own.eos_token_id = stop_ids(self.model, {}, self.tokenizer, chat["end_of_turn_id"])

    # Training and evaluation.

    def setup(self, stage: str) -> None:
        super().setup(stage)
        # Some published tokenizers have a token that no text uses, and the data checks every id.
        size = self.model_info().vocab_size
        if stage == "fit" and self.tokenizer and (excess := tokens_beyond(self.tokenizer, size)):
            log.warning(f"{excess}. Otherwise a record that has such a token is a bad record")

    def forward(self, batch: CausalLMBatch) -> ScoredTokens:
        """The batch's targets and the states that predict them. `.scores()` rates each one."""
        lengths, is_target = lengths_and_targets(batch)
        return self._runner(UnpaddedDecoder)(batch["input_ids"], lengths, is_target=is_target)

    def evaluate_batch(self, batch: CausalLMBatch, split: str) -> Evaluated:
        outputs = [_Output() for _ in batch["input_ids"]]
        terms = {}
        if split != "predict":
            scored = self(batch)
            terms = self._terms(scored, batch)
            if self._metrics:
                pairs = torch.stack([scored.choices(), scored.targets]).int().cpu()
                for output, tokens in zip(outputs, pairs.split(scored.counts, 1), strict=True):
                    output.tokens = tokens.numpy()
        continues = self._generates(split, batch)
        if self._continuation_metrics and not continues:
            raise RelitError("continuation_metrics need the prompts of a CausalLMDataModule")
        if continues and not batch.get("filler"):
            prompts, settings = batch_prompts(batch), self.generation
            if "questions" in batch:
                settings = self._stopping_at(self._decided(CHAT_FORMAT)["end_of_turn_id"], settings)
            write(self.model, [one for one in prompts if one], settings, self.tokenizer)
            for output, prompt in zip(outputs, prompts, strict=True):
                output.continuation = prompt
        return Evaluated(terms, outputs if continues or self._metrics else [])

    def _generates(self, split: str, batch: CausalLMBatch | None) -> bool:
        """With no batch, it answers for the trainer's data."""
        if batch is None:
            data = self.trainer.datamodule  # type: ignore[attr-defined]
            has_prompts = bool(getattr(data, "prompt_length", None) or self._decided(CHAT_FORMAT))
        else:
            has_prompts = "prompt_lengths" in batch or "questions" in batch
        # Validation recurs, so it continues prompts only if something scores the result.
        is_wanted = split != "eval" or bool(self._continuation_metrics)
        return split == "predict" or (has_prompts and is_wanted and not self.prediction_loss_only)

    def _terms(self, scored: ScoredTokens, batch: CausalLMBatch) -> dict[str, Term]:
        nll, loss, rank = scored.scores(self.label_smoothing)  # Each [tokens].
        counted = rank <= _MRR_CUTOFF
        values = {"loss": loss, "nll": nll}
        if (unknown := self._unknown_id()) is not None:
            values["unknown_percent"] = scored.targets == unknown
            counted &= scored.targets != unknown
        values |= {"accuracy": counted & (rank == 1), "mrr": counted.float() / rank}
        terms = {name: Term(value.float().sum(), len(rank)) for name, value in values.items()}
        for number, name in enumerate(batch.get("kind_names", ()), 1):
            of_kind: Tensor = batch["kinds"] == number
            terms[f"mrr_{name}"] = Term((values["mrr"] * of_kind).sum(), of_kind.sum())
        return terms

    def _unknown_id(self) -> int | None:
        # GPT-2 names its end token as the unknown one, and has no unknown words.
        unknown = getattr(self.tokenizer, "unk_token_id", None)
        return None if unknown == getattr(self.tokenizer, "eos_token_id", None) else unknown

    def summarize_split(self, means: dict[str, float], outputs: list[Any], split: str) -> Summary:
        metrics = {name: 100 * mean for name, mean in means.items() if name not in ("loss", "nll")}
        if "loss" in means:
            metrics = {"loss": means["loss"], "perplexity": perplexity(means["nll"])} | metrics
        if pairs := [output.tokens for output in outputs if output.tokens is not None]:
            metrics |= scores(self._metrics, *torch.from_numpy(np.hstack(pairs)).long())
        done = [output.continuation for output in outputs if output.continuation is not None]
        if not done:
            return Summary(metrics)
        files = output_files(done, self.tokenizer)
        if split != "eval":
            report_cuts(self.model, done, split)
        if split != "predict":
            predictions = [line["prediction"] for line in files["predictions.jsonl"]]
            references = [[one.reference_text(self.tokenizer)] for one in done]
            metrics |= scores(self._continuation_metrics, predictions, references)
            metrics["hit_limit_percent"] = 100 * sum(one.hit_limit for one in done) / len(done)
        return Summary(metrics, files)
