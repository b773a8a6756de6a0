"""The encoder-decoder, and the classifier that is fine-tuned from its encoder."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init

from relit import RelitError
from relit.models import heads
from relit.models.packing.token_losses import ScoredTokens
from relit.models.pixel.batch import Loss, PatchBatch, take, upload
from relit.models.pixel.config import PixelMAEConfig
from relit.models.pixel.pixels import dice, squared_error, to_pixels
from relit.models.pixel.text_decoder import QueryProjection, TextDecoder, TiedHead
from relit.models.pixel.vision import Encoder, ImageDecoder, Stack, position_table
from relit.patches import to_uint8


class EncoderNetwork(PreTrainedModel):
    """What the networks built on `Encoder` share."""

    config: PixelMAEConfig
    encoder: Encoder
    base_model_prefix = "encoder"
    main_input_name = "batch"
    supports_gradient_checkpointing = True

    def get_input_embeddings(self) -> nn.Linear:
        return self.encoder.projection

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        # Children come before their parents, which may then override them.
        std = self.config.initializer_range
        if isinstance(module, QueryProjection):
            init.normal_(module.weight, std=module.initial_std)
        elif isinstance(module, nn.Linear):
            # As in MAE. A fixed deviation of 0.02 suits width 768 but starves a small model.
            init.xavier_uniform_(module.weight)
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, Stack):
            init.copy_(module.positions, position_table(self.config, module.positions.shape[1]))
        elif isinstance(module, Encoder):
            init.normal_(module.cls_token, std=std)
        elif isinstance(module, ImageDecoder):
            init.normal_(module.mask_token, std=std)
            init.normal_(module.head.weight, std=std)
        else:
            super()._init_weights(module)


class PixelMAE(EncoderNetwork):
    """An encoder of patches, with an image decoder, a text decoder or both.

    To fine-tune for generation, load an export with `from_pretrained(path, image_decoder=False)`.
    """

    def __init__(self, config: PixelMAEConfig) -> None:
        super().__init__(config)
        if not (config.image_decoder or config.text_decoder):
            raise RelitError(
                "with neither image_decoder nor text_decoder there is nothing to learn"
            )
        self.encoder = Encoder(config)
        self.image_decoder = ImageDecoder(config) if config.image_decoder else None
        self.text_decoder = TextDecoder(config) if config.text_decoder else None
        self.post_init()
        self._keys_to_ignore_on_load_unexpected = {
            rf"^{name}\." for name in ("image_decoder", "text_decoder") if not getattr(config, name)
        }

    def forward(self, batch: PatchBatch, label_smoothing: float = 0.0) -> dict[str, Loss]:
        """Give the unweighted losses of whichever decoders there are.

        `mae_loss` is summed over patches that are masked and attended, `dice_loss` over examples
        that have any, and `text_loss` over tokens.
        """
        states, lengths = self.encoder(batch)
        totals = {}
        if self.image_decoder is not None:
            predictions = self.image_decoder(states, batch, batch.mask)
            patches = take(batch.patches, np.flatnonzero(batch.mask))
            totals["mae_loss"] = squared_error(self.config, predictions, patches)
            totals["dice_loss"] = dice(self.config, predictions, patches, batch.masked_lengths)
        if self.text_decoder is not None:
            hidden = self.text_decoder(states, lengths, batch)
            targets = upload(np.concatenate(batch.tokens), hidden)
            sizes, head = [len(text) for text in batch.tokens], TiedHead(self.text_decoder)
            totals["text_loss"] = ScoredTokens(hidden, targets, sizes, head).loss(label_smoothing)
        return {name: Loss(totals[name], size) for name, size in self.config.counts(batch).items()}

    @torch.no_grad()
    def reconstruct(self, batch: PatchBatch) -> Tensor:
        """Predict every attended patch, masked or not, as uint8 shaped like `batch.patches`.

        `unpatchify` turns each of `batch.split(...)` into a picture. Under `norm_pix_loss` each
        patch's brightness and contrast are the true patch's. Call it in eval mode: dropout would
        draw from the training's random numbers.
        """
        if self.image_decoder is None:
            raise RelitError("this model has no image decoder, so it cannot draw patches")
        states, _ = self.encoder(batch)
        predictions = self.image_decoder(states, batch, np.ones_like(batch.mask))
        return to_uint8(to_pixels(self.config, predictions, batch.patches))

    @torch.no_grad()
    def generate(self, batch: PatchBatch, max_new_tokens: int) -> list[list[int]]:
        """Decode greedily, in eval mode. An output that does not end in EOS hit the limit."""
        if self.text_decoder is None:
            raise RelitError("this model has no text decoder, so it cannot generate text")
        states, lengths = self.encoder(batch)
        return self.text_decoder.generate(states, lengths, max_new_tokens)


class PixelClassifier(EncoderNetwork):
    """The encoder with a head for `config.num_labels` classes or, if that is 1, a score."""

    def __init__(self, config: PixelMAEConfig) -> None:
        super().__init__(config)
        if config.pooling not in ("cls", "mean"):
            raise RelitError(f"pooling is {config.pooling!r}: use 'cls' or 'mean'")
        self.encoder = Encoder(config)
        self.head = nn.Sequential(
            nn.Dropout(config.hidden_dropout_prob),
            nn.Linear(config.hidden_size, config.hidden_size),
            nn.Tanh(),
            nn.Dropout(config.hidden_dropout_prob),
            nn.Linear(config.hidden_size, len(config.id2label or ())),
        )
        self.post_init()

    @classmethod
    def from_encoder(
        cls, pretrained: EncoderNetwork, labels: Sequence[str] | None, pooling: str = "cls"
    ) -> Self:
        """Put a new head on a copy of the encoder of a `PixelMAE` or of another classifier.

        Args:
            pretrained: The network whose encoder is copied.
            labels: The names of the classes, in order; None to predict a score.
            pooling: "cls", or the "mean" of CLS and the attended patches.
        """
        config = copy.deepcopy(pretrained.config)
        config.pooling = pooling
        config.image_decoder = config.text_decoder = False
        classifier = cls(config)
        classifier.encoder.load_state_dict(pretrained.encoder.state_dict())
        classifier.start_output_layer(labels)
        return classifier

    def start_output_layer(self, labels: Sequence[str] | None) -> None:
        """Replace the last layer by an untrained one for these classes or, with None, a score."""
        heads.start_output_layer(self, labels)

    def forward(self, batch: PatchBatch) -> Tensor:
        """Give float32 logits or scores, (examples, num_labels)."""
        states, lengths = self.encoder(batch)
        if self.config.pooling == "cls":
            pooled = take(states, lengths.cumsum() - lengths)
        else:
            pooled = torch.stack([rows.mean(dim=0) for rows in states.split(lengths.tolist())])
        return self.head(pooled).float()

    def loss(self, logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Loss:
        """Cross-entropy against class indices, or squared error against scores, over examples."""
        return Loss(heads.classification_loss(logits, labels, label_smoothing), len(labels))
