"""A cause in full: how it happens, how it is recognised, and how it is confirmed and fixed."""

from llmortem.catalog import Cause
from llmortem.present.views.document import Block, Item


def chain_so_far(cause: Cause, failed_requests: int | None) -> tuple[str, ...]:
    """The chain of events, only as far as an incident is known to have gone."""
    return cause.chain if failed_requests else cause.chain[: cause.steps_without_failures]


def describe(cause: Cause) -> Block:
    parts = [
        ("Mechanism", cause.mechanism),
        ("Chain", " → ".join(cause.chain)),
        ("Rule", cause.rule),
        *(("Look-alike", f"`{other.cause}`: {other.difference}.") for other in cause.look_alikes),
        ("Confirm", cause.experiment),
        ("Fix", cause.fix),
        ("No use", cause.will_not_help),
    ]
    return Block(f"{cause.id}: {cause.title}", [Item(text, label) for label, text in parts if text])
