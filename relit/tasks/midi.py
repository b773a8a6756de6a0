"""MIDI files as text, one miditok token a word, and back again."""

import inspect
from collections.abc import Mapping
from typing import Any

from relit.runtime.errors import RelitError
from relit.tasks.vocabulary import origin_of, word_tokenizer

# Those that can write all instruments as one sequence over one vocabulary.
_TOKENIZATIONS = ("TSD", "REMI", "MIDILike")
_DEFAULTS = {"tokenization": "TSD", "use_tempos": True}
_FIXED = {"use_programs": True, "one_token_stream_for_programs": True}


def midi_settings(tokenizer: Any) -> dict[str, Any] | None:
    """The settings that a vocabulary of MIDI events was made with; None for any other."""
    return (origin_of(tokenizer) or {}).get("midi")


class MidiCodec:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        try:
            import miditok
        except ImportError:
            raise RelitError("MIDI needs miditok: pip install miditok") from None
        self.settings: dict[str, Any] = {**_DEFAULTS, **settings}
        options = dict(self.settings)
        name = options.pop("tokenization")
        if name not in _TOKENIZATIONS:
            raise RelitError(f"midi.tokenization is one of {', '.join(_TOKENIZATIONS)}, not {name}")
        known = set(inspect.signature(miditok.TokenizerConfig).parameters)
        # miditok itself would accept a misspelt name and ignore it.
        if unknown := set(options) - (known - {"kwargs", "special_tokens", *_FIXED}):
            raise RelitError(f"midi.{min(unknown)} is not an option of miditok that can be set")
        try:
            for key in {"beat_res", "beat_res_rest"} & set(options):
                # YAML and JSON have no pairs as keys, so (0, 4) is written "0_4", as miditok does.
                options[key] = {tuple(map(int, k.split("_"))): v for k, v in options[key].items()}
            self._events = getattr(miditok, name)(miditok.TokenizerConfig(**options, **_FIXED))
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise RelitError(f"miditok cannot use the settings {dict(settings)}: {error}") from None

    def tokenizer(self) -> Any:
        words = (word for word in self._events.vocab if word not in self._events.special_tokens)
        return word_tokenizer(words, {"midi": self.settings}, delimited=True)

    def read(self, content: bytes) -> tuple[str, int]:
        """A file's events, and the number of notes that the vocabulary has no place for."""
        from symusic import Score

        score: Any = Score.from_midi(content)
        kept = self._events.preprocess_score(score)
        if not kept.note_num():
            raise ValueError("it has no notes within the vocabulary")
        words = self._events.encode(kept, no_preprocess_score=True).tokens
        return " ".join(words), score.note_num() - kept.note_num()

    def write(self, text: str) -> bytes:
        """Events that make up no whole note, as a model may give, are passed over."""
        from miditok import TokSequence

        return self._events.decode(TokSequence(tokens=text.split())).dumps_midi()
