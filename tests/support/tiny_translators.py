"""transformers' real multilingual tokenizer classes over tiny vocabularies, and tiny networks."""

import io
import json

import sentencepiece
import torch
import transformers
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

from tests.support.tiny_seq2seq import SHAPES, WORDS

CODES = {
    "nllb": ["deu_Latn", "fra_Latn"],
    "mbart50": ["de_DE", "fr_XX"],
    "mbart": ["de_DE", "fr_XX"],
    "m2m100": ["de", "fr"],
}
_MODEL_TYPES = {"nllb": "m2m_100", "m2m100": "m2m_100", "mbart50": "mbart"}
_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
_PIECES = [f"▁{word}" for word in WORDS]


def _sentencepiece_files(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(WORDS),
        model_writer=model,
        model_type="word",
        vocab_size=len(WORDS) + 3,
        minloglevel=2,
        num_threads=1,
    )
    folder.mkdir(parents=True)
    (folder / "pieces.model").write_bytes(model.getvalue())
    vocabulary = {token: number for number, token in enumerate(_SPECIALS + _PIECES)}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    return str(folder / "pieces.model"), str(folder / "vocab.json")


def _tokenizer(kind, folder):
    if kind == "nllb":
        letters = sorted(set("".join(_PIECES)))
        return transformers.NllbTokenizer({t: n for n, t in enumerate(_SPECIALS + letters)})
    if kind in ("mbart", "mbart50"):
        scored = [(token, -1.0) for token in [*_SPECIALS, *_PIECES, "en_XX", "de_DE", "fr_XX"]]
        name = "MBart50Tokenizer" if kind == "mbart50" else "MBartTokenizer"
        return getattr(transformers, name)(scored)
    pieces, vocabulary = _sentencepiece_files(folder)
    if kind == "marian":
        return transformers.MarianTokenizer(pieces, pieces, vocabulary)
    codes = [f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES["m2m100"]]
    return transformers.M2M100Tokenizer(vocabulary, pieces, additional_special_tokens=codes)


def save_model(kind, folder):
    """`kind` is marian or a key of CODES."""
    tokenizer = _tokenizer(kind, folder.with_name(f"{folder.name}-pieces"))
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 1, "eos_token_id": 2}
    settings = SHAPES["bart"] | tokens | {"decoder_start_token_id": 2, "forced_eos_token_id": None}
    config = transformers.AutoConfig.for_model(_MODEL_TYPES.get(kind, kind), **settings)
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
