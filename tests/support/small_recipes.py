"""Every shipped recipe with a tiny network of its own family, and data made on the spot.

A new recipe joins by itself if its DataModule and its network's family are known here. Otherwise
the tests that run all recipes fail, and say what to add.
"""

import json
import random

import pytest
import torch
import transformers as hf
import yaml
from PIL import Image

from relit.models.loading import load_tokenizer
from relit.models.pixel import PixelMAE, PixelMAEConfig, export_vit_mae
from tests.conftest import ROOT
from tests.support import tiny_chat, tiny_pixels, tiny_qa, tiny_seq2seq

RECIPES = {
    path.stem: yaml.safe_load(path.read_text()) for path in sorted(ROOT.glob("configs/*.yaml"))
}
_LORA = yaml.safe_load((ROOT / "configs/overlays/lora.yaml").read_text())["model"]["init_args"]
RECIPES["chat-with-lora"] = json.loads(json.dumps(RECIPES["chat"]))
RECIPES["chat-with-lora"]["model"]["init_args"] |= _LORA | {"activation_checkpointing": True}
# Large initial weights, so that the loss depends clearly on the context.
_SIZES = tiny_pixels.SIZES | {"initializer_range": 0.2}
_BYTES = {"vocab_size": 260, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_GPT2 = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 64, "initializer_range": 0.2}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}


def task_of(name):
    return RECIPES[name]["model"]["class_path"].rpartition(".")[2]


def small_recipe(name, folder):
    """Write the recipe, shrunk to four steps, and return its path."""
    config = json.loads(json.dumps(RECIPES[name]))
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    torch.manual_seed(0)
    model["pretrained"] = _network(model["pretrained"], folder / "network")
    if "tokenizer" in model:
        model["tokenizer"] = "bytes"
    if task_of(name) in ("CausalLMModule", "Seq2SeqModule"):
        model["generation"] = model.get("generation", {}) | {"max_new_tokens": 3}
    if model.get("task") == "generate":
        model["max_new_tokens"] = 3
    data |= small_data(name, folder)
    trainer = config["trainer"]
    for option in ("max_steps", "val_check_interval"):
        trainer.pop(option, None)
    accumulate = min(2, trainer.get("accumulate_grad_batches", 1))
    trainer |= {"max_epochs": 1, "accumulate_grad_batches": accumulate, "num_sanity_val_steps": 1}
    trainer |= {"limit_train_batches": 4 * accumulate, "enable_model_summary": False}
    trainer |= {f"limit_{split}_batches": 1 for split in ("val", "test", "predict")}
    for callback in trainer.get("callbacks", []):
        if "warmup_steps" in callback.get("init_args", {}):
            callback["init_args"]["warmup_steps"] = 1
    (folder / "recipe.yaml").write_text(yaml.safe_dump(config))
    return folder / "recipe.yaml"


def small_data(name, folder):
    """The options that give a recipe's DataModule a little data, for all four splits."""
    kind, given = RECIPES[name]["data"]["class_path"], RECIPES[name]["data"]["init_args"]
    write = _DATA.get(kind.rpartition(".")[2])
    assert write, f"add data for {kind} to {__file__}"
    options = write(folder, given, RECIPES[name]["model"])
    splits = dict.fromkeys(("val", "test", "predict"), options["train"])
    return splits | {"val_fraction": 0, "test_fraction": 0, "batch_size": 2} | options


def _network(pretrained, folder):
    if isinstance(pretrained, dict):
        return pretrained | _smaller(pretrained)
    source = pretrained.lower()
    if "vit-mae" in source:
        export_vit_mae(PixelMAE(PixelMAEConfig(**tiny_pixels.PHOTO)), folder)
        return str(folder)
    tokenizer = load_tokenizer("bytes")
    if "pixel-mae" in source:
        network = PixelMAE(PixelMAEConfig(**tiny_pixels.MAE, vocab_size=len(tokenizer)))
    elif "gpt2" in source:
        network = hf.GPT2LMHeadModel(hf.GPT2Config(**_GPT2 | _BYTES))
    elif "bert" in source or "minilm" in source:
        tokenizer = tiny_qa.tokenizer()
        sizes = {"vocab_size": len(tokenizer), "initializer_range": 0.2}
        if "distilbert" in source:
            config = hf.DistilBertConfig(dim=16, n_layers=1, n_heads=2, hidden_dim=32, **sizes)
            tokenizer.model_input_names = ["input_ids", "attention_mask"]
        else:
            config = hf.BertConfig(**_SIZES | sizes)
        network = hf.AutoModel.from_config(config)
    elif "t5" in source:
        config = hf.T5Config(decoder_start_token_id=1, **_T5 | _BYTES)
        network = hf.T5ForConditionalGeneration(config)
    elif "instruct" in source:
        tokenizer = tiny_chat.tokenizer()
        network = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**tiny_chat.LLAMA))
    else:
        assert any(kind in source for kind in ("llama", "smollm", "qwen")), (
            f"add a tiny network like {pretrained} to {__file__}"
        )
        network = hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **_SIZES | _BYTES))
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _smaller(config):
    """Sizes only. Dropout stays, and so does a head width that the kernel needs padded."""
    if config["model_type"] == "gpt2":
        head_width = config["n_embd"] // config["n_head"]
        return _GPT2 | {"n_embd": 2 * (head_width if head_width % 8 else 8)}
    known = {"relit_pixel_mae": tiny_pixels.MAE, "relit_pixel_lm": tiny_pixels.LM}
    assert config["model_type"] in known, f"add sizes for {config['model_type']} to {__file__}"
    return known[config["model_type"]]


def _records(folder, records):
    return {"train": tiny_qa.write_jsonl(folder / "train.jsonl", records)}


def _files(folder, suffix, write):
    (folder / "files").mkdir()
    for number in range(16):
        write(folder / "files" / f"{number}.{suffix}", random.Random(number))
    return {"train": str(folder / "files")}


def _questions(folder, given, model):
    return _records(folder, tiny_qa.questions(16, longest=20)) | tiny_qa.WINDOWS


def _pairs(folder, given, model):
    columns = given.get("columns", {})
    pairs = tiny_seq2seq.pairs(16, longest=4)
    return _records(folder, [{columns.get(k, k): v for k, v in pair.items()} for pair in pairs])


def _conversations(folder, given, model):
    records = tiny_chat.conversations(16)
    prompts = [{"messages": record["messages"][:-1]} for record in records[:2]]
    return _records(folder, records) | {"predict": tiny_qa.write_jsonl(folder / "p.jsonl", prompts)}


def _labelled(folder, given, model):
    texts = tiny_pixels.texts(16)
    records = [text | {"label": "ab"[at % 2]} for at, text in enumerate(texts)]
    return _records(folder, records) | {"columns": None}


def _screenshots(folder, given, model):
    if "Classifier" in model["class_path"] or model["init_args"].get("task") == "generate":
        return _labelled(folder, given, model)
    drawn = {"drawn_tokens": 9} if "PixelLM" in model["class_path"] else {}
    return _records(folder, tiny_pixels.texts(16)) | drawn


def _photos(folder, given, model):
    return _files(folder, "png", _write_photo)


def _write_photo(path, rng):
    Image.frombytes("RGB", (4, 4), rng.randbytes(48)).resize((48, 40)).save(path)


def _write_words(path, rng):
    path.write_text(" ".join(rng.choices(tiny_qa.WORDS, k=rng.randint(3, 9))))


def _write_code(path, rng):
    path.write_text(
        "\n".join(rng.choices(["x = f(1)", "import os", "y.z += 2"], k=rng.randint(1, 3)))
    )


def _write_piece(path, rng):
    symusic = pytest.importorskip("symusic")
    score, track = symusic.Score(8), symusic.Track()
    for at in range(rng.randint(4, 9)):
        track.notes.append(symusic.Note(8 * at, 8, rng.randint(60, 70), 64))
    score.tracks.append(track)
    score.dump_midi(path)


def _sequences(folder, given, model):
    writers = {
        "documents": ("txt", _write_words),
        "python": ("py", _write_code),
        "midi": ("mid", _write_piece),
    }
    smaller = {"max_length": 32, "stride": 16, "prompt_length": 8}
    sizes = {name: size for name, size in smaller.items() if name in given}
    return _files(folder, *writers[given["format"]]) | sizes


_DATA = {
    "QADataModule": _questions,
    "Seq2SeqDataModule": _pairs,
    "CausalLMDataModule": _sequences,
    "ChatDataModule": _conversations,
    "ScreenshotDataModule": _screenshots,
    "ImageDataModule": _photos,
    "TextClassifierDataModule": _labelled,
}
