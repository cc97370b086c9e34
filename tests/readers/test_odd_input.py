"""Input that once made a parser crash, or take time that grew with the square of its size."""

import json
import random

import pytest

from llmortem.errors import SkippedError
from llmortem.readers import transcripts
from llmortem.readers.base import Chunk
from llmortem.readers.formats import FORMATS, recognise
from llmortem.readers.traces.reprs import parse_printed
from llmortem.settings import Settings
from tests.readers.samples import chat, deltas
from tests.readers.test_trace_formats import BLOB_ROW, ENVOY_JSON, INDEXED, SAMPLE, SPEND_ROW, har, span


def read(text):
    return FORMATS[recognise(text.encode())].read(Chunk(text.encode(), 0, True, {}, "input", Settings()))


# At these sizes the quadratic versions take hours, so no clock is needed.
def test_a_brace_and_many_line_ends_is_skipped():
    with pytest.raises(SkippedError):
        recognise(b"answer:\n{" + b"\n" * 250_000 + b"x\n")


@pytest.mark.parametrize("start", ["content='", "{ id: 'chatcmpl-1', text: '"])
def test_a_long_printed_string_that_is_cut_short_is_refused(start):
    with pytest.raises(ValueError, match="cut short"):
        parse_printed(start + "it\\'s " * 300_000)


def test_each_broken_document_costs_only_its_own_length(monkeypatch):
    sizes, decode = [], transcripts._DECODER.raw_decode
    monkeypatch.setattr(transcripts._DECODER, "raw_decode", lambda text: sizes.append(len(text)) or decode(text))
    parsed = read('{"a" ?\n' * 10_000 + json.dumps(chat("é" * 20_000), indent=1))
    assert (len(parsed.rejects), parsed.frames["requests"][0]["content_chars"].item()) == (10_000, 20_000)
    assert sum(size > 20_000 for size in sizes) == 2


def test_a_stream_kept_as_text_may_name_its_events():
    stream = "".join(f"event: chunk\ndata: {json.dumps(event)}\n\n" for event in deltas())
    assert read(json.dumps({"raw": stream})).frames["requests"][0]["excerpt"].item() == "Paris."


def test_an_attribute_with_thousands_of_dots_is_a_reject():
    attributes = {"llm.request.type": "chat", "gen_ai.completion" + ".0" * 5000: 1}
    assert "RecursionError" in read(json.dumps(span(**attributes))).rejects[0][1]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("sample", [BLOB_ROW, ENVOY_JSON, SAMPLE, SPEND_ROW, span(**INDEXED), json.loads(har({}))])
def test_a_field_of_any_other_type_leaves_the_other_records_alone(sample):
    chance, texts = random.Random(0), [json.dumps(sample)]
    for _ in range(60):
        changed = json.loads(texts[0])
        holder, key = chance.choice(list(places(changed)))
        holder[key] = chance.choice([None, True, -1, 1e308, 10**30, "", "\ud800", "²", [], [[]], [None], {}, {"a": 1}])
        texts.append(json.dumps(changed))
    assert read("\n".join(texts)).frames["requests"][0]["line"][0] == 1
