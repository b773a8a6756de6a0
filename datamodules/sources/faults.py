"""The two kinds of fault in data: a bad record, which may be skipped, and a failed read."""

from traceback import walk_tb

from relit.runtime.errors import RelitError


class BadRecord(RelitError):
    """One record that cannot be used. A reader yields it in the record's place, and reads on."""

    def __init__(self, origin: str, cause: str) -> None:
        super().__init__(origin, cause)
        self.origin, self.cause = origin, cause

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause}"

    def refusal(self) -> RelitError:
        """The error that ends a run at this record."""
        return RelitError(f"{self} (`bad_records: skip` leaves out and lists such records)")


class ReadError(RelitError):
    """A file is missing, unreachable or damaged. It is never skipped, as a retry may work."""


def blamed_on(origin: str, error: RelitError) -> BadRecord:
    """Make a bad record of an error that work on the record raised, unless a read has failed."""
    cause = str(error).removeprefix(f"{origin}: ")
    if _comes_from_the_machine(error):
        raise ReadError(f"{origin}: {cause}") from error
    return BadRecord(origin, cause)


def _comes_from_the_machine(error: BaseException | None) -> bool:
    while error is not None:
        # Pillow reports a damaged image as an OSError too, but gives it no error number.
        if isinstance(error, ReadError | MemoryError) or getattr(error, "errno", None):
            return True
        error = error.__cause__ or _caught_within(error)
    return False


def _caught_within(error: BaseException) -> BaseException | None:
    """The error's context, unless that is only what some caller further up is handling."""
    context = error.__context__
    if context is None or context.__traceback__ is None:
        return None
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return context if context.__traceback__.tb_frame in frames else None
