"""Which encoding some bytes are in."""

import chardet

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# What Excel saves as "CSV" in Western Europe and the Americas, China, Japan and Korea.
WINDOWS = ("cp1252", "gb18030", "cp932", "cp949")


def encoding_of(data: bytes, candidates: tuple[str, ...]) -> str:
    """The likeliest of the candidates, or else the first."""
    default = candidates[0]
    found = chardet.detect(data, include_encodings=candidates, no_match_encoding=default, empty_input_encoding=default)
    return (found["encoding"] or default).lower()


def sheet_as_utf8(data: bytes) -> bytes:
    """Several programs may append to one sheet, so the rows that are already UTF-8 stay as they are."""
    rows = data.splitlines(keepends=True)
    others = {row: None for row in rows if row.decode(errors="ignore").encode() != row}
    encoding = encoding_of(b"".join(others), WINDOWS)
    return b"".join(row.decode(encoding, "replace").encode() if row in others else row for row in rows)
