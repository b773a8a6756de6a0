"""BERT-base, t5-base and a 1B Llama with random weights, and data with the lengths of real text.

Nothing is downloaded or read. On the pretend GPU, networks and texts are tiny. Lengths are
log-normal, with the median and spread measured on the data set that each class names.
"""

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from relit.datamodules import CausalLMDataModule, QADataModule, Seq2SeqDataModule
from relit.lit_modules import CausalLMModule, QAModule, Seq2SeqModule
from tests.support import card

_SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "cls_token": "<s>", "unk_token": "<unk>"}
_SHALLOW = {"num_hidden_layers": 2, "vocab_size": 8000}
_TINY = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 100}


class Workload:
    """relit takes `records`; transformers takes each one's `example`, through `collator`."""

    accumulate = 1
    # The templates of one text and of a pair.
    templates = ("$A", "$A $B:1")
    input_names = ("input_ids", "attention_mask")

    def __init__(self):
        self.sizes = self.real if card.IS_REAL else self.real | _TINY | self.tiny
        used = min(self.sizes["vocab_size"], _SHALLOW["vocab_size"])
        words = [f"w{number}" for number in range(len(_SPECIAL), used)]
        self._vocabulary = [*_SPECIAL.values(), *words]
        ids = {word: number for number, word in enumerate(self._vocabulary)}
        backend = Tokenizer(models.WordLevel(ids, "<unk>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        backend.post_processor = processors.TemplateProcessing(
            *self.templates, special_tokens=[(token, ids[token]) for token in ("<s>", "</s>")]
        )
        self.tokenizer = hf.PreTrainedTokenizerFast(
            tokenizer_object=backend, model_input_names=list(self.input_names), **_SPECIAL
        )
        self.collator = hf.DataCollatorForSeq2Seq(self.tokenizer)

    def network(self, shallow=False):
        """The same weights each time. A shallow one has the real width but small checkpoints."""
        sizes = self.sizes | (_SHALLOW if shallow and card.IS_REAL else {})
        config = self._config(**sizes, pad_token_id=0, eos_token_id=1, bos_token_id=2)
        torch.manual_seed(0)
        with torch.device("cuda" if card.IS_REAL else "cpu"):  # A CPU takes long to draw 1B.
            return self.auto_class.from_config(config)

    def records(self, count, seed=0):
        rng = np.random.default_rng(seed)
        return [self._record(rng, f"{seed}-{number}") for number in range(count)]

    def _words(self, rng, median, spread, longest):
        length = min(median * rng.lognormal(0, spread), longest) / (1 if card.IS_REAL else 8)
        drawn = rng.integers(len(_SPECIAL), len(self._vocabulary), max(2, round(length)))
        return [self._vocabulary[number] for number in drawn]


class BertQA(Workload):
    """SQuAD's questions and paragraphs, in windows of 384 tokens."""

    batch_size = 64
    auto_class, data = hf.AutoModelForQuestionAnswering, QADataModule
    real = {"vocab_size": 30522}  # noqa: RUF012
    tiny = {"intermediate_size": 64}  # noqa: RUF012
    templates = ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1")
    input_names = ("input_ids", "token_type_ids", "attention_mask")
    _config = hf.BertConfig

    def __init__(self):
        super().__init__()
        self.collator = hf.DataCollatorWithPadding(self.tokenizer)

    def module(self, network, **options):
        return QAModule(network, tokenizer=self.tokenizer, **options)

    def _record(self, rng, name):
        question, context = self._words(rng, 12, 0.31, 40), self._words(rng, 146, 0.42, 340)
        at = int(rng.integers(1, len(context)))
        answers = {"text": [context[at]], "answer_start": [len(" ".join(context[:at])) + 1]}
        texts = {"question": " ".join(question), "context": " ".join(context)}
        return {"id": name, "answers": answers} | texts

    def example(self, record):
        encoded = self.tokenizer(record["question"], record["context"])
        at = encoded.char_to_token(0, record["answers"]["answer_start"][0], 1)
        return dict(encoded) | {"start_positions": at, "end_positions": at}

    def targets_in(self, example):
        return 1


class T5Translation(Workload):
    """WMT14's sentences, English to German."""

    batch_size = 256
    auto_class, data = hf.AutoModelForSeq2SeqLM, Seq2SeqDataModule
    real = {  # noqa: RUF012
        "vocab_size": 32128,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "d_ff": 3072,
    }
    tiny = {"d_ff": 64, "d_kv": 16}  # noqa: RUF012
    templates = ("$A </s>", "$A </s> $B </s>")

    def _config(self, hidden_size, num_hidden_layers, num_attention_heads, **others):
        sizes = {"num_layers": num_hidden_layers, "num_heads": num_attention_heads}
        return hf.T5Config(d_model=hidden_size, decoder_start_token_id=0, **sizes, **others)

    def module(self, network, **options):
        writing = {"generation": {"max_new_tokens": 4}, "scorers": ["bleu"]}
        return Seq2SeqModule(network, tokenizer=self.tokenizer, **writing, **options)

    def _record(self, rng, name):
        source = self._words(rng, 25, 0.51, 100)
        usual = 1.23 * len(source) * (1 if card.IS_REAL else 8)
        return {"source": " ".join(source), "target": " ".join(self._words(rng, usual, 0.21, 120))}

    def example(self, record):
        return dict(self.tokenizer(record["source"], text_target=record["target"]))

    def targets_in(self, example):
        return len(example["labels"])


class Llama1B(Workload):
    """TinyLlama's sizes, on the sections of WikiText-2's articles, up to 2,048 tokens."""

    batch_size, accumulate = 8, 4
    auto_class = hf.AutoModelForCausalLM
    real = {  # noqa: RUF012
        "vocab_size": 32000,
        "hidden_size": 2048,
        "num_hidden_layers": 22,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "intermediate_size": 5632,
    }
    tiny = {"num_key_value_heads": 1, "intermediate_size": 64}  # noqa: RUF012
    _config = hf.LlamaConfig

    def module(self, network, **options):
        return CausalLMModule(network, tokenizer=self.tokenizer, **options)

    def data(self, *splits, **options):
        return CausalLMDataModule(*splits, max_length=2048, add_eos=False, **options)

    def _record(self, rng, name):
        return {"text": " ".join(self._words(rng, 488, 0.99, 2048))}

    def example(self, record):
        ids = self.tokenizer(record["text"]).input_ids
        return {"input_ids": ids, "labels": ids}

    def targets_in(self, example):
        return len(example["labels"]) - 1


WORKLOADS = {"bert-base-qa": BertQA, "t5-base": T5Translation, "llama-1b": Llama1B}
