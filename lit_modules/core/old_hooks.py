"""Keeps the subclasses working that were written on `BaseModule`'s underscore hooks."""

from typing import Any

from relit.runtime.deprecation import link_renamed

_RENAMED = {
    "_loss_terms": "loss_terms",
    "_evaluate": "evaluate_batch",
    "_summarize": "summarize_split",
    "_offer": "model_info",
    "_accept": "use_data_info",
}


class OldHooks:
    term_weights: dict[str, float]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        link_renamed(cls, _RENAMED)

    def _adopt(self: Any, pretrained: Any, tokenizer: Any, build: Any) -> None:
        self.load_network(pretrained, build, tokenizer=tokenizer)

    @property
    def _loss_weights(self) -> dict[str, float]:
        return self.term_weights

    @_loss_weights.setter
    def _loss_weights(self, weights: dict[str, float]) -> None:
        self.term_weights = weights
