"""Settings of the pixel networks. The defaults are the paper's."""

from copy import deepcopy
from typing import Any

import numpy as np
from transformers import AutoConfig, LlamaConfig, PreTrainedConfig

from relit import RelitError
from relit.models.pixel.batch import PatchBatch

# <img>, </img> and <patch>, the last ids of PixelLM's vocabulary.
ADDED_TOKENS = 3
_DEFAULT_TEXT_CONFIG = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 2816,
    "vocab_size": 32000 + ADDED_TOKENS,
    "tie_word_embeddings": False,
}


class PatchConfig(PreTrainedConfig):
    """What all pixel networks know about their images.

    Attributes:
        image_height: In pixels.
        image_width: In pixels.
        patch_size: The side of a patch, in pixels.
        num_channels: 3 for RGB, 1 for grey.
        image_mean: Subtracted from pixels in 0-1 before the patch projection; one number, or one
            for each channel. The default centres black text on white: uncentred, the white that
            all patches share swamps both the projection and its gradient.
        image_std: Divides the pixels after that.
        normalize_targets: Predict pixels after `image_mean` and `image_std`, as ViT-MAE does,
            instead of pixels in 0-1.
        norm_pix_loss: Standardise each target patch by its own mean and variance.
        rendering: The renderer's settings and font hashes. Only stored, to travel with the weights.
        label_set: The labels that the model was fine-tuned on. Only stored, likewise.
    """

    image_height: int = 16
    image_width: int = 8176
    patch_size: int = 16
    num_channels: int = 3
    image_mean: float | list[float] = 0.875
    image_std: float | list[float] = 0.25
    normalize_targets: bool = False
    norm_pix_loss: bool = True
    rendering: dict[str, Any] | None = None
    label_set: dict[str, Any] | None = None

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of patches."""
        return self.image_height // self.patch_size, self.image_width // self.patch_size

    @property
    def num_patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def patch_values(self) -> int:
        return self.patch_size**2 * self.num_channels

    def counts(self, batch: PatchBatch) -> dict[str, int]:
        """The `size` of each loss that the network will give, from the batch's host side alone."""
        raise NotImplementedError

    def check_geometry(self) -> None:
        if self.image_height % self.patch_size or self.image_width % self.patch_size:
            raise RelitError(
                f"image_height {self.image_height} and image_width {self.image_width} must be "
                f"multiples of patch_size {self.patch_size}"
            )
        for name in ("image_mean", "image_std"):
            value = getattr(self, name)
            if isinstance(value, list | tuple) and len(value) != self.num_channels:
                raise RelitError(
                    f"{name} has {len(value)} entries but num_channels is {self.num_channels}: "
                    "give one number, or one for each channel"
                )


class PixelMAEConfig(PatchConfig):
    """Settings of `PixelMAE` and `PixelClassifier`, beyond those of `PatchConfig`.

    Sizes with no prefix are the encoder's, `decoder_` ones the image decoder's (both named as in
    ViT-MAE), and `text_` ones the text decoder's. Class labels are transformers' `id2label`.

    Attributes:
        image_decoder: Whether there is an image decoder.
        text_decoder: Whether there is a text decoder.
        embedding_layer_norm: Normalise the encoder's input.
        hidden_dropout_prob: Dropout on the residual branches of all three parts.
        attention_probs_dropout_prob: Dropout on the attention weights of all three parts.
        pooling: What the classifier reads: "cls", or the "mean" of CLS and the attended patches.
    """

    model_type = "relit_pixel_mae"

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    embedding_layer_norm: bool = False

    image_decoder: bool = True
    decoder_hidden_size: int = 512
    decoder_num_hidden_layers: int = 8
    decoder_num_attention_heads: int = 16
    decoder_intermediate_size: int = 2048

    text_decoder: bool = True
    text_hidden_size: int = 768
    text_num_hidden_layers: int = 12
    text_num_attention_heads: int = 12
    text_intermediate_size: int = 3072
    text_max_positions: int = 2048
    vocab_size: int = 50265
    bos_token_id: int = 0
    eos_token_id: int = 2

    hidden_act: str = "gelu"
    qkv_bias: bool = True
    layer_norm_eps: float = 1e-12
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    initializer_range: float = 0.02
    pooling: str = "cls"

    def counts(self, batch: PatchBatch) -> dict[str, int]:
        counts = {}
        if self.image_decoder:
            counts["mae_loss"] = int(batch.mask.sum())
            counts["dice_loss"] = int(np.count_nonzero(batch.masked_lengths))
        if self.text_decoder:
            counts["text_loss"] = sum(map(len, batch.tokens))
        return counts


class PixelLMConfig(PatchConfig):
    """Settings of `PixelLM`, beyond those of `PatchConfig`.

    Attributes:
        text_config: A Llama-type config, or its dict. Its `bos_token_id` starts each sequence, and
            its `vocab_size` is the tokenizer's plus 3, for <img>, </img> and <patch>.
        newline_token_id: The token that ends each row of patches. The default is Llama's.
    """

    model_type = "relit_pixel_lm"
    # Older releases of transformers find the nested config by the first name, newer by the second.
    sub_configs = {"text_config": AutoConfig}  # noqa: RUF012
    sub_configs_defaults = {"text_config": LlamaConfig}  # type: ignore[dict-item]  # noqa: RUF012

    image_width: int = 8192
    text_config: Any = None
    newline_token_id: int = 13

    def __post_init__(self, **kwargs: Any) -> None:
        given = _DEFAULT_TEXT_CONFIG if self.text_config is None else self.text_config
        if not isinstance(given, PreTrainedConfig):
            self.text_config = AutoConfig.for_model(**{"model_type": "llama", **deepcopy(given)})
        super().__post_init__(**kwargs)

    @property
    def image_positions(self) -> int:
        """The positions before the text: BOS, <img>, each row and its newline, and </img>."""
        return 3 + self.num_patches + self.grid[0]

    def counts(self, batch: PatchBatch) -> dict[str, int]:
        tokens = self.scored_tokens(batch)
        return {"pixel_loss": int(batch.lengths.sum()), "text_loss": int(tokens.sum())}

    def scored_tokens(self, batch: PatchBatch) -> np.ndarray:
        newlines = (batch.lengths > 0) * self.grid[0]
        return newlines + np.maximum([len(text) for text in batch.tokens] - batch.unscored, 0)
