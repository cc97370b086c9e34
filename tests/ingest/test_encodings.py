"""Sheets as Excel saves them in each part of the world."""

import pytest

from tests.ingest.staging import staged

HEADER = "started_at,latency_s,finish_reason,output\n"


def rows(text, count=20):
    return "".join(f"{1773480413 + n},1,stop,{text}\n" for n in range(count))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Größe für Äpfel", "cp1252"),
        ("não há ação – 5 €", "cp1252"),
        ("巴黎是法国的首都。", "gbk"),
        ("東京は日本の首都です。", "cp932"),
        ("파리는 프랑스의 수도입니다.", "cp949"),
        ("Größe 巴黎", "utf-8-sig"),
        ("Größe 巴黎", "utf-16-le"),
        ("Größe 巴黎", "utf-32"),
    ],
)
def test_a_sheet_keeps_its_text(tmp_path, text, encoding):
    lake = staged(tmp_path, (HEADER + rows(text)).encode(encoding))
    assert lake.rows("requests", "excerpt") == [text] * 20


@pytest.mark.parametrize("text", ["東京は日本の首都です。", "crème brûlée"])
def test_one_stray_byte_leaves_the_other_rows_alone(tmp_path, text):
    lake = staged(tmp_path, (HEADER + rows(text)).encode() + rows("café", 1).encode("cp1252"))
    assert lake.rows("requests", "excerpt") == [*[text] * 20, "café"]
