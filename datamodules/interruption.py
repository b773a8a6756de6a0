from relit.runtime.interruption import Interrupted, between_pieces  # noqa: F401
