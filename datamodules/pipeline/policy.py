"""What the option `bad_records` does with a bad record, and with too many of them."""

from enum import StrEnum

from relit.runtime.errors import RelitError

from ..sources.faults import BadRecord

# Past this many bad records, the rest of a source is not waited for to see if it is better.
_ENOUGH_TO_JUDGE = 100_000


class Policy(StrEnum):
    STOP = "stop"
    SKIP = "skip"
    # This one serves `find_bad_records`. It skips, however many there are.
    LIST = "list"

    def admit(self, bad: BadRecord) -> None:
        """Raise, unless the record may be left out."""
        if self is Policy.STOP:
            raise bad.refusal() from None

    def refuse_mostly_bad(self, label: str, bad: int, total: int, example: BadRecord) -> None:
        if self is Policy.SKIP and 2 * bad > total:
            raise RelitError(
                f"{label} is mostly bad, which `bad_records: skip` does not cover: "
                f"{min(bad, total):,} of {total:,} records, such as {example}"
            )

    def refuse_early(self, label: str, bad: int, so_far: int, example: BadRecord) -> None:
        if bad >= _ENOUGH_TO_JUDGE:
            self.refuse_mostly_bad(label, bad, so_far, example)
