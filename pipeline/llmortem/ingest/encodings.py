"""Which encoding some bytes are in."""

import codecs
from contextlib import suppress

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# What Excel saves as "CSV" in Western Europe and the Americas, China, Japan and Korea.
WINDOWS = ("cp1252", "gb18030", "cp932", "cp949")


def encoding_of(data: bytes, candidates: tuple[str, ...]) -> str:
    """The likeliest of the candidates, or else the first."""
    import chardet

    default = candidates[0]
    found = chardet.detect(data, include_encodings=candidates, no_match_encoding=default, empty_input_encoding=default)
    return (found["encoding"] or default).lower()


def unicode_encoding_of(head: bytes) -> str:
    """Of a file that begins so. Nearly all are plain UTF-8, and those need not wait for chardet's models to load."""
    if b"\0" not in head and not head.startswith(codecs.BOM_UTF8):
        with suppress(UnicodeDecodeError):
            codecs.getincrementaldecoder("utf-8")().decode(head)
            return "utf-8"
    return encoding_of(head, UNICODE)


def sheet_as_utf8(data: bytes) -> bytes:
    """Several programs may append to one sheet, so the rows that are already UTF-8 stay as they are."""
    rows = data.splitlines(keepends=True)
    others = {row: None for row in rows if row.decode(errors="ignore").encode() != row}
    encoding = encoding_of(b"".join(others), WINDOWS)
    return b"".join(row.decode(encoding, "replace").encode() if row in others else row for row in rows)
