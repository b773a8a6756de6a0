"""The network that a pixel module's `pretrained` stands for."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

from transformers import AutoModelForCausalLM, PreTrainedConfig, ViTMAEConfig

from relit import RelitError
from relit.models.loading import build_network, explained, load_config, load_network
from relit.models.pixel.config import ADDED_TOKENS, PatchConfig, PixelLMConfig, PixelMAEConfig
from relit.models.pixel.lm import PixelLM
from relit.models.pixel.mae import PixelClassifier, PixelMAE
from relit.models.pixel.vit_mae import config_from_vit_mae, from_vit_mae

Source = str | PreTrainedConfig
Config = TypeVar("Config", bound=PatchConfig)
# A checkpoint's config holds these too. The last is what a data set of photos decided.
_STORED_ONLY = {"transformers_version", "model_type", "photo_mask_ratio"}


def build_mae(source: Source, settings: Mapping[str, Any], tokenizer: Any) -> PixelMAE:
    """`settings` are config fields to change. A new text decoder gets `tokenizer`'s vocabulary."""
    config = _mae_config(source)
    new_decoder = not (isinstance(source, str) and config.text_decoder)
    if tokenizer is not None and new_decoder:
        settings = {**settings, "vocab_size": len(tokenizer), **token_ids(config, tokenizer)}
    changed = _changed(config, settings)
    if not isinstance(source, str):
        return PixelMAE(changed)
    if _stored_config(source).model_type == ViTMAEConfig.model_type:
        return from_vit_mae(source, **settings)
    return _load(PixelMAE, source, config, changed)


def build_classifier(source: Source, settings: Mapping[str, Any]) -> PixelClassifier:
    config = _mae_config(source)
    changed = _changed(config, {**settings, "image_decoder": False, "text_decoder": False})
    if not isinstance(source, str):
        return PixelClassifier(changed)
    if not (config.image_decoder or config.text_decoder):
        return _load(PixelClassifier, source, config, changed)
    return classifier_on(build_mae(source, settings, None))


def classifier_on(network: PixelMAE) -> PixelClassifier:
    """Its classes are placeholders until the data has been read."""
    classifier = PixelClassifier.from_encoder(network, ["0", "1"], network.config.pooling)
    classifier.config.label_set = None
    return classifier


def build_lm(source: Any, settings: Mapping[str, Any], tokenizer: Any) -> PixelLM:
    """`source` is a pixel or plain language model: a name, a config, or a ready plain network."""
    if isinstance(source, PreTrainedConfig):
        given = source if isinstance(source, PixelLMConfig) else PixelLMConfig(text_config=source)
        config = _changed(given, settings)
        if tokenizer is not None:
            config.text_config.vocab_size = len(tokenizer) + ADDED_TOKENS
            use_token_ids(config, tokenizer)
        return PixelLM(config)
    stored = _stored_config(source) if isinstance(source, str) else None
    if isinstance(stored, PixelLMConfig):
        return _load(PixelLM, source, stored, _changed(stored, settings))
    _changed(PixelLMConfig(), settings)
    ids = {} if tokenizer is None else token_ids(PixelLMConfig(), tokenizer)
    if isinstance(source, str):
        source = build_network(AutoModelForCausalLM, source)
    # OLMo 2 names no start token.
    if getattr(source.config, "bos_token_id", None) is None and tokenizer is not None:
        source.config.bos_token_id = _first(tokenizer.bos_token_id, tokenizer.eos_token_id)
    return PixelLM.from_language_model(source, **{**ids, **settings})


def token_ids(config: PatchConfig, tokenizer: Any) -> dict[str, int]:
    """The fields of `config` that name tokens."""
    end = _first(tokenizer.eos_token_id, tokenizer.sep_token_id)
    if end is None:
        raise RelitError("the tokenizer has no end-of-sequence token; use one that has")
    if isinstance(config, PixelLMConfig):
        newline = tokenizer.encode("\n", add_special_tokens=False)
        return {"newline_token_id": newline[-1] if newline else end}
    # OPT's tokenizer has <s>, but calls </s> its BOS.
    known = tokenizer.get_vocab().get("<s>")
    start = _first(known, tokenizer.bos_token_id, tokenizer.cls_token_id, tokenizer.pad_token_id)
    return {"bos_token_id": _first(start, end), "eos_token_id": end}


def use_token_ids(config: PatchConfig, tokenizer: Any) -> None:
    config.update(token_ids(config, tokenizer))
    if isinstance(config, PixelLMConfig):
        starts = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.sep_token_id
        config.text_config.bos_token_id = _first(*starts)
        config.text_config.eos_token_id = _first(*starts[1:])


def _first(*ids: Any) -> Any:
    return next((token for token in ids if token is not None), None)


def _stored_config(source: Source) -> Any:
    return load_config(source) if isinstance(source, str) else source


def _mae_config(source: Source) -> PixelMAEConfig:
    config = _stored_config(source)
    if isinstance(config, ViTMAEConfig):
        return config_from_vit_mae(config)
    if not isinstance(config, PixelMAEConfig):
        raise RelitError(
            f"pretrained is a {config.model_type} model; give a {PixelMAEConfig.model_type} or a "
            "ViT-MAE such as facebook/vit-mae-base"
        )
    return config


def _changed(config: Config, settings: Mapping[str, Any]) -> Config:
    # transformers keeps a field that it does not know, so a misspelt size would do nothing.
    known = vars(type(config)()).keys() | _STORED_ONLY
    unknown = [name for name in (*vars(config), *settings) if name not in known and name[0] != "_"]
    if unknown:
        raise RelitError(f"{config.model_type} has no setting {', '.join(unknown)}")
    changed = copy.deepcopy(config)
    changed.update(dict(settings))
    return changed


def _load(kind: Any, source: str, stored: PatchConfig, config: PatchConfig) -> Any:
    sizes = ("patch_size", "num_channels", "image_height", "image_width")
    if any(getattr(stored, name) != getattr(config, name) for name in sizes):
        raise RelitError(f"{source} was trained on its own {', '.join(sizes)}; keep them")
    with explained("model", source):
        return load_network(kind, source, config=config)
