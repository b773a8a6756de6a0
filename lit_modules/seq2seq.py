"""Text to text, with an encoder-decoder or a decoder-only model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric
from torchmetrics import text as torchmetrics_text
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PretrainedConfig,
)

from relit.metrics.text import BLEU, ROUGE, ChrF, ExactMatch
from relit.models import loading
from relit.models.generation import checked_settings, generate, overridden
from relit.models.length_warnings import warn_of_limit, warn_of_minimum
from relit.models.loading import Pretrained, TokenizerSource
from relit.models.packing.decoders import UnpaddedDecoder, UnpaddedEncoderDecoder
from relit.models.packing.token_losses import ScoredTokens
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.runtime.seeds import derive
from relit.tasks.batches import Seq2SeqBatch
from relit.tasks.handshake import PAIR_FORMAT, DataInfo, ModelInfo
from relit.tasks.languages import set_languages, target_language_settings
from relit.tasks.pairs import PairFormat, measured

from .core.evaluation import Evaluated, Summary, perplexity, scores
from .core.language_model import LanguageModule
from .core.losses import Term, check_label_smoothing
from .core.optimizer import OptimizerFactory
from .core.samples import log_samples

_SCORERS = {"bleu": BLEU, "chrf": ChrF, "rouge": ROUGE, "exact_match": ExactMatch}
# These take one reference for each prediction, not a list.
_SINGLE_REFERENCE = (
    torchmetrics_text.CharErrorRate,
    torchmetrics_text.EditDistance,
    torchmetrics_text.MatchErrorRate,
    torchmetrics_text.WordErrorRate,
    torchmetrics_text.WordInfoLost,
    torchmetrics_text.WordInfoPreserved,
)


class Seq2SeqModule(LanguageModule):
    """Writes a target for each source: translation, summarisation and the like.

    It logs `loss`, and in evaluation also `perplexity`, the scores of `scorers` and `metrics`, and
    the shares of texts that were cut. It writes `predictions.jsonl` and `samples.md`.

    Args:
        pretrained: A hub name or folder; a config, to start from scratch; or a ready network.
        lr: The peak learning rate.
        weight_decay: Applied to all but biases and normalisation weights.
        optimizer: Any torch optimiser; AdamW by default. It is given `lr` and `weight_decay`.
        tokenizer: A name, folder or tokenizer; the one beside `pretrained` by default.
        added_tokens: Tokens to add to the tokenizer. The embeddings grow to hold them.
        label_smoothing: The share of each target token that is spread over the vocabulary.
        generation: Settings of transformers' `generate`, such as {num_beams: 4}. They beat the
            model's own. With no length from either, it is the data's `max_target_length`.
            By default they are those that the model was exported with.
        prediction_loss_only: Validate and test by the loss alone, without generating.
        scorers: Which of bleu, chrf, rouge and exact_match to report.
        metrics: More metrics by name, each updated with (predictions, lists of references).
            One with a scorer's name takes its place.
        samples: How many of a split's first outputs to log as a table.
        packing: Compute real tokens only. If off, or not possible, sorted sub-batches are used.
        compile: Compile the network's layers with torch.compile.
        lora: Train LoRA adapters on a frozen base. It holds settings of peft's `LoraConfig`.
        activation_checkpointing: Save memory by computing each layer again in backward.

    Raises:
        RelitError: If `pretrained` is only an encoder, or `generation` has an unknown setting.
    """

    _free_on_resume = (*LanguageModule._free_on_resume, "samples")

    def __init__(
        self,
        pretrained: Pretrained,
        lr: float = 5e-5,
        weight_decay: float = 0.0,
        optimizer: OptimizerFactory | None = None,
        *,
        tokenizer: TokenizerSource | None = None,
        added_tokens: list[str] | None = None,
        label_smoothing: float = 0.0,
        generation: dict[str, Any] | None = None,
        prediction_loss_only: bool = False,
        scorers: Sequence[str] = ("bleu", "chrf", "rouge", "exact_match"),
        metrics: dict[str, Metric] | None = None,
        samples: int = 8,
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
        if not set(scorers) <= set(_SCORERS):
            raise RelitError(f"scorers must be a list from {', '.join(_SCORERS)}, not {scorers!r}")
        if samples < 0:
            raise RelitError(f"samples must be at least 0, not {samples}")
        self.label_smoothing = label_smoothing
        self.prediction_loss_only = prediction_loss_only
        self.samples = samples
        self._metrics = {name: _SCORERS[name]() for name in scorers} | (metrics or {})
        self.load_network(pretrained, _build, tokenizer=tokenizer, added_tokens=added_tokens)
        options = self._task_options({"generation": None}, generation=generation)
        self.generation = checked_settings(options["generation"])
        config = self.model.config
        _check_kind(config)
        stored = (self._decided(PAIR_FORMAT) or {}) | {"encoder_decoder": config.is_encoder_decoder}
        self._format = PairFormat.fitting(positions=loading.max_positions(self.model), **stored)
        self._loaded_format = self._format

    def generate(
        self,
        texts: Sequence[str],
        *,
        prefix: str | None = None,
        batch_size: int = 16,
        seed: int = 0,
        **settings: Any,
    ) -> list[str]:
        """Write a target for each text. Cut inputs and outputs are reported in a warning.

        Args:
            texts: The sources.
            prefix: By default, that of the data that the model last ran on.
            batch_size: Texts at a time. It does not affect the result.
            seed: With a text's position, decides its sampling.
            **settings: Any of transformers' `generate`. They beat the module's `generation`.
        """
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise RelitError("generate takes a list of texts, such as generate(['A dog runs.'])")
        set_languages(self._usable_tokenizer())
        if batch_size < 1:
            raise RelitError(f"batch_size must be at least 1, not {batch_size}")
        texts = list(texts)
        form = self._format if prefix is None else replace(self._format, prefix=prefix)
        form.check(self.tokenizer)
        sources = form.sources(self.tokenizer, texts) if texts else []
        # Similar lengths together, for less padding.
        order = sorted(range(len(texts)), key=lambda at: len(sources[at].ids))
        written: dict[int, dict[str, Any]] = {}
        for start in range(0, len(order), batch_size):
            chosen = order[start : start + batch_size]
            batch = {
                "source": [texts[at] for at in chosen],
                "prompts": [sources[at].ids for at in chosen],
                "source_truncated": [sources[at].truncated for at in chosen],
                "seed": [derive(seed, at) for at in chosen],
            }
            written.update(zip(chosen, self._write(batch, settings, None), strict=True))
        self._warn_of_minimum(settings)
        self._warn_of_limit(list(written.values()), settings)
        if cut := sum(source.truncated for source in sources):
            log.warning(
                f"{cut:,} of {len(texts):,} texts were cut to {form.max_source_length} tokens"
            )
        return [written[at]["prediction"] for at in range(len(texts))]

    def forward(self, batch: Seq2SeqBatch) -> ScoredTokens:
        """The teacher-forced targets: `.loss()` is their sum, and `.counts` their lengths."""
        if "lengths" in batch:
            lengths, counts = batch["lengths"], batch["target_lengths"]
        else:
            lengths, counts = measured(batch, self._format.encoder_decoder)
        if self._format.encoder_decoder:
            run = self._runner(UnpaddedEncoderDecoder)
            return run(batch["input_ids"], lengths, batch["labels"], counts)
        prompts = [length - count for length, count in zip(lengths, counts, strict=True)]
        return self._runner(UnpaddedDecoder)(batch["input_ids"], lengths, prompts)

    def model_info(self) -> ModelInfo:
        return replace(super().model_info(), task={"pair_format": self._loaded_format})

    def use_data_info(self, info: DataInfo) -> None:
        super().use_data_info(info)
        if PAIR_FORMAT not in info.task:
            return
        self._format = PairFormat(**info.task[PAIR_FORMAT])
        own = getattr(self.model, "generation_config", None)
        if own is not None and self.tokenizer is not None:
            # Targets end in the tokenizer's end token, so generation has to stop at it too.
            end, stops = self.tokenizer.eos_token_id, own.eos_token_id
            stops = [stops] if isinstance(stops, int) else stops or []
            if end is not None and end not in stops:
                known = [stop for stop in stops if stop in self.tokenizer.all_special_ids]
                own.eos_token_id = [end, *known]
            for name, value in target_language_settings(self.tokenizer).items():
                setattr(own, name, value)  # The export then writes that language by itself.

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "predict" or not self.prediction_loss_only:
            self._warn_of_minimum({})

    def evaluate_batch(self, batch: Seq2SeqBatch, split: str) -> Evaluated:
        terms, encoded = {}, None
        if "labels" in batch:
            scored = self(batch)
            encoded, (nll, loss) = scored.encoded, scored.losses(self.label_smoothing)
            terms = {"loss": Term(loss.sum(), len(loss)), "nll": Term(nll.sum(), len(nll))}
        if "prompts" not in batch:  # A foreign loader: there is no text to score against.
            if split == "predict":
                raise RelitError("to predict, use a Seq2SeqDataModule, or module.generate(texts)")
            return Evaluated(terms)
        cut = {"source": batch["source_truncated"], "target": batch["target_truncated"]}
        for side, flags in cut.items():
            terms[f"{side}s_truncated_percent"] = Term(torch.tensor(100 * sum(flags)), len(flags))
        if batch.get("filler") or not self._generates(split, batch):
            return Evaluated(terms)
        if encoded and not self._scores_its_prompts(batch):
            encoded = None
        outputs = self._write(batch, {}, encoded)
        if split != "predict":
            for output, references in zip(outputs, batch["references"], strict=True):
                output["references"] = list(references)
        return Evaluated(terms, outputs)

    def _scores_its_prompts(self, batch: Seq2SeqBatch) -> bool:
        """A subclass, or its data's, may give the loss other sources, such as noisy ones."""
        if type(self).forward is not Seq2SeqModule.forward or "lengths" not in batch:
            return False
        rows = zip(batch["input_ids"].tolist(), batch["lengths"], strict=True)
        return [ids[:length] for ids, length in rows] == [*map(list, batch["prompts"])]

    def _generates(self, split: str, batch: Seq2SeqBatch | None) -> bool:
        has_prompts = batch is None or "prompts" in batch
        return has_prompts and (split == "predict" or not self.prediction_loss_only)

    def _write(
        self, batch: Mapping[str, Any], settings: Mapping[str, Any], encoded: list[Any] | None
    ) -> list[dict[str, Any]]:
        """The lines of predictions.jsonl. A blank source gets a blank prediction."""
        outputs = [
            {"prediction": "", "source": source, "source_truncated": cut, "hit_limit": False}
            for source, cut in zip(batch["source"], batch["source_truncated"], strict=True)
        ]
        rows = [row for row, source in enumerate(batch["source"]) if source.strip()]
        language = target_language_settings(self.tokenizer)
        results = generate(
            self.model,
            [batch["prompts"][row] for row in rows],
            language | overridden(self.generation, settings),
            seeds=[batch["seed"][row] for row in rows],
            tokenizer=self.tokenizer,
            defaults={"max_new_tokens": self._format.max_target_length},
            encoded=encoded and [encoded[row] for row in rows],
        )
        for row, (ids, hit_limit) in zip(rows, results, strict=True):
            # Not every tokenizer counts its language codes as special.
            start = int(ids[:1] == [language.get("forced_bos_token_id")])
            text = self.tokenizer.decode(ids[start:], skip_special_tokens=True)
            outputs[row] |= {"prediction": text, "hit_limit": hit_limit}
        return outputs

    def summarize_split(self, means: dict[str, float], outputs: list[Any], split: str) -> Summary:
        if "nll" in means:
            means["perplexity"] = perplexity(means.pop("nll"))
        if not outputs:
            return Summary(means)
        if not self.trainer.sanity_checking:
            self._warn_of_limit(outputs, {})
        table = [
            {"source": output["source"], "prediction": output["prediction"]}
            | ({} if split == "predict" else {"reference": "\n".join(output["references"])})
            for output in outputs[: self.samples]
        ]
        log_samples(self.trainer, split, table)
        files = {"predictions.jsonl": outputs}
        if split == "predict":
            return Summary({}, files)
        means["hit_limit_percent"] = 100 * sum(o["hit_limit"] for o in outputs) / len(outputs)
        predictions = [output["prediction"] for output in outputs]
        for name, metric in self._metrics.items():
            single = isinstance(metric, _SINGLE_REFERENCE)
            references = [o["references"][0] if single else o["references"] for o in outputs]
            # ROUGE's keys say what they are: rouge1, not rouge_rouge1.
            name = "" if name == "rouge" and isinstance(metric, ROUGE) else name
            means |= scores({name: metric}, predictions, references)
        return Summary(means, files)

    def _warn_of_minimum(self, settings: Mapping[str, Any]) -> None:
        lengths = self._format.max_source_length, self._format.max_target_length
        warn_of_minimum(self.model, overridden(self.generation, settings), *lengths)

    def _warn_of_limit(self, outputs: list[dict[str, Any]], settings: Mapping[str, Any]) -> None:
        settings, hits = overridden(self.generation, settings), [o["hit_limit"] for o in outputs]
        warn_of_limit(self.model, settings, self._format.max_target_length, hits)


def _build(source: str | PretrainedConfig) -> nn.Module:
    config: Any = source
    if isinstance(source, str):
        config = loading.load_config(source)
    _check_kind(config)
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return loading.build_network(auto_class, source)


def _check_kind(config: PretrainedConfig) -> None:
    if config.is_encoder_decoder:
        if not hasattr(config, "decoder_start_token_id"):
            raise RelitError("the config needs a decoder_start_token_id; T5 uses its pad id, 0")
    # transformers would load it, and it would learn by reading the tokens it is to predict.
    elif type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        raise RelitError(
            f"{config.model_type} is an encoder, which cannot write text; use an encoder-decoder "
            "such as T5, or a decoder such as GPT-2"
        )
