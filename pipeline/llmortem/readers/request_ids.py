"""A request has up to three ids. Everything is joined on the one that the client sees."""

import polars as pl


def client_id(id_: pl.Expr, has_tail: pl.Expr) -> pl.Expr:
    """Undo what the endpoint and the engine add: a sample number, a random tail, a prompt or turn number.

    `has_tail` says where the id is the engine's own, in a release that appends 8 hex digits to it. A real tail
    starts with the variant digit of a UUID. The order matters, because a client's own id may look like any of these.
    """
    id_ = id_.str.replace(r"^\d+_((?:chat)?cmpl-|chat-|resp_)", "${1}").str.replace(r"_parallel_sample_\d+$", "")
    return _without_tail(id_, has_tail).str.replace(r"^(?:(cmpl-.+)-\d+|(resp_.+)_\d+)$", "${1}${2}")


def client_ids(ids: pl.Series, *, has_tail: pl.Series | None = None) -> pl.Series:
    """`client_id` for a column. It is quicker on chat ids, which have nothing added but a tail."""
    is_numbered = (ids.str.contains("_", literal=True) | ids.str.starts_with("cmpl-")).any()
    if has_tail is None and not is_numbered:
        return ids
    undo = client_id if is_numbered else _without_tail
    return ids.to_frame().select(undo(pl.first(), pl.lit(False if has_tail is None else has_tail))).to_series()


def _without_tail(id_: pl.Expr, has_tail: pl.Expr) -> pl.Expr:
    # After an id of the server's own making, any 8 hex digits are a tail.
    tail = r"-[89ab][0-9a-f]{7}$|^chatcmpl-[0-9a-f]{16}-[0-9a-f]{8}$"
    return pl.when(has_tail & id_.str.contains(tail)).then(id_.str.head(-9)).otherwise(id_)
