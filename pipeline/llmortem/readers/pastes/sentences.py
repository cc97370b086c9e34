"""A person's own sentences, and the symptom that they describe."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from llmortem.catalog.described import DescribedSymptom, described_symptoms
from llmortem.readers.pastes.lines import Line

# A manual or a README mentions every symptom, and reports none.
_MOST_CHARS_OF_REPORT = 8000
_LONGEST_PARAGRAPH = 2000
_TEMPLATE = re.compile(r"\s*(?:- \[[ xX]\] |#{3,} |</?(?:details|summary|img)|_No response_)")
_END = re.compile(r"(?<=[.!?;])\s+(?=[A-Z`*(]|vLLM|v?\d\.)|(?<=。)")
_DENIAL = re.compile(
    r"(?i)(?:\b(?:no|not|never|without|nor|neither|avoids?|prevents?|rules? out|instead of|rather than)|n't)"
    r"(?:\W+\w+){0,2}\W*$"
)


class Sentence(NamedTuple):
    line: int
    text: str


def sentences_of(prose: list[Line]) -> list[Sentence]:
    """Without an issue template's own words. A paragraph that was wrapped by hand is joined first."""
    written = [line for line in prose if line.text.strip() and not _TEMPLATE.match(line.text)]
    written = [line for line in written if len(line.text) <= _LONGEST_PARAGRAPH]
    if sum(len(line.text) for line in written) > _MOST_CHARS_OF_REPORT:
        return []
    found: list[Sentence] = []
    for _, run in groupby(enumerate(written), lambda pair: pair[1].number - pair[0]):
        for at, (_, line) in enumerate(run):
            first, *rest = _END.split(line.text.strip())
            if at and first[0].islower() and found[-1].text[-1:].isalnum():
                found[-1] = Sentence(found[-1].line, f"{found[-1].text} {first}")
            else:
                rest.insert(0, first)
            found += [Sentence(line.number, text) for text in rest if text]
    return found


def asserted(pattern: str, sentences: list[Sentence]) -> Iterator[tuple[Sentence, re.Match[str]]]:
    """The matches that no denial stands before, as one does in "there is no OOM"."""
    for sentence in sentences:
        for found in re.finditer(pattern, sentence.text):
            if not _DENIAL.search(sentence.text[max(found.start() - 40, 0) : found.start()]):
                yield sentence, found


def find_symptom(
    sentences: list[Sentence], answers: list[Line], printed: list[Line]
) -> tuple[int, DescribedSymptom] | None:
    """The most telling symptom, and its line."""
    last_stats = [line for line in printed if "generation throughput" in line.text][-1:]
    everything = "\n".join([*(said.text for said in sentences), *(line.text for line in (*answers, *last_stats))])
    quotes = [Line(s.line, quote) for s in sentences for quote in re.findall(r'`[^`]+`|"[^"]+"', s.text)]
    # A sentence may quote a marker only to explain it, so a quotation outranks only symptoms that name no cause.
    shown = ((q.number, symptom) for symptom in described_symptoms() for q in quotes if _fits(symptom.shown, q.text))
    for symptom in described_symptoms():
        if not re.search(symptom.beside, everything, re.I) or re.search(symptom.unless, everything, re.I):
            continue
        lines = [
            *(line.number for line in answers if _fits(symptom.shown, line.text)),
            *(sentence.line for pattern in symptom.said for sentence, _ in asserted(f"(?i){pattern}", sentences)),
            *(line.number for line in printed if sentences and _fits(symptom.logged, line.text)),
        ]
        if lines:
            return next(shown, (lines[0], symptom)) if symptom.cause == "unknown" else (lines[0], symptom)
    return next(shown, None)


def _fits(patterns: tuple[str, ...], text: str) -> bool:
    return any(re.search(pattern, text) for pattern in patterns)


def shows_a_symptom(text: str) -> bool:
    """Whether a text looks like a bad answer, whatever is said about it."""
    return any(_fits(symptom.shown, text) for symptom in described_symptoms() if not symptom.beside)
