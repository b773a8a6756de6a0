"""Real English that every Python installation has, for demos that download nothing."""

import re

SOURCE = "pydoc:topics"
# Indented code, grammar rules, tables and underlined headings.
_NOT_PROSE = re.compile(r"\A\s|::=|[-=*~]{4}|\|")


def paragraphs() -> list[str]:
    """The prose of the language reference, each paragraph once although topics overlap."""
    from pydoc_data.topics import topics

    blocks = (block for _, topic in sorted(topics.items()) for block in topic.split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if not _NOT_PROSE.search(block))
    return list(dict.fromkeys(filter(None, prose)))
