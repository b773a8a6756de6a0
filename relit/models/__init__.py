"""Networks and their mathematics. Private: use them through `relit.lit_modules`."""
