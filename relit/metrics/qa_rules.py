"""How each QA scorer normalises an answer and cuts it into the units that F1 counts."""

import re
import string
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import regex


@dataclass(frozen=True)
class Rules:
    """One scorer's treatment of one language. The three patterns are regular expressions."""

    # Replaced by a space before punctuation is deleted, so that they still separate words.
    separators: str | None = None
    unicode_punctuation: bool = False
    articles: str | None = None
    # Characters that are words of their own, in scripts written without spaces.
    single_character_words: str | None = None
    f1_by_character: bool = False

    def words(self, answer: str) -> list[str]:
        """The normalised answer. Two answers match exactly when their words do."""
        text = answer.lower()
        if self.separators:
            text = re.sub(self.separators, " ", text)
        text = "".join(character for character in text if not self._is_punctuation(character))
        if self.articles:
            text = re.sub(self.articles, " ", text)
        if self.single_character_words:
            text = re.sub(self.single_character_words, r" \g<0> ", text)
        return text.split()

    def f1_units(self, words: list[str]) -> list[str]:
        return list("".join(words)) if self.f1_by_character else words

    def _is_punctuation(self, character: str) -> bool:
        return character in string.punctuation or (
            self.unicode_punctuation and unicodedata.category(character).startswith("P")
        )


def _whole_words(words: str) -> str:
    return rf"\b(?:{'|'.join(words.split())})\b"


SQUAD_RULES = Rules(articles=_whole_words("a an the"))
KORQUAD_RULES = Rules(separators="['\"《》<>〈〉()‘’]", f1_by_character=True)

_MLQA_ARTICLES = {
    # The official scorer removes alif-lam wherever it occurs, inside words too.
    "ar": "ال",
    "de": _whole_words("ein eine einen einem eines einer der die das den dem des"),
    "en": SQUAD_RULES.articles,
    "es": _whole_words("un una unos unas el la los las"),
    "hi": None,
    "vi": _whole_words("của là cái chiếc những"),
}
MLQA_RULES = {
    language: Rules(unicode_punctuation=True, articles=articles)
    for language, articles in _MLQA_ARTICLES.items()
} | {"zh": Rules(unicode_punctuation=True, single_character_words=r"[\u4e00-\u9fa5]")}

# These languages have no one official scorer, so the rules are relit's own. Japanese and Thai put
# no spaces between words and count characters, as KorQuAD does. French follows MLQA's pattern.
OWN_RULES = {
    "ja": Rules(unicode_punctuation=True, f1_by_character=True),
    "th": Rules(unicode_punctuation=True, f1_by_character=True),
    "fr": Rules(
        separators=r"\bl['’]|['’]",
        unicode_punctuation=True,
        articles=_whole_words("le la les un une des du au aux"),
    ),
}

# The scripts that need rules of their own, by the language whose rules suit them.
_SCRIPTS = {
    "ar": r"\p{Arabic}",
    "hi": r"\p{Devanagari}",
    "ja": r"\p{Hiragana}\p{Katakana}",
    "ko": r"\p{Hangul}",
    "th": r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}",
    "zh": r"\p{Han}",
}
_ANSWERS_SAMPLED = 2000


def better_language(language: str, answers: Iterable[str]) -> str | None:
    """The language whose rules suit the script of `answers`, if those of `language` do not."""
    letters = "".join(filter(str.isalpha, "".join(islice(answers, _ANSWERS_SAMPLED))))
    counts = {name: len(regex.findall(f"[{script}]", letters)) for name, script in _SCRIPTS.items()}
    # Japanese is written in Chinese characters too, and a few answers may have nothing else.
    if language == "ja" or 10 * counts["ja"] > counts["zh"]:
        counts["ja"] += counts.pop("zh")
    commonest = max(counts, key=counts.__getitem__)
    # Latin names take several letters for each character of these scripts, so a third is enough.
    if 3 * counts[commonest] > len(letters):
        return None if commonest == language else commonest
    return "en" if letters and counts.get(language) == 0 else None


def script_advice(language: str, references: Iterable[Iterable[str]]) -> str | None:
    better = better_language(language, (text for answers in references for text in answers))
    return better and (
        f"the scoring rules of language {language} do not suit the answers' script, so F1 will "
        f"mislead; set model.language to {better}"
    )
