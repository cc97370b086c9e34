"""The symptom that a report is about. Its first line decides; failing that, its sentences vote."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from llmortem.catalog.described import BOTH, DescribedSymptom, described_symptoms, spelled_out
from llmortem.catalog.reading import Stage
from llmortem.readers.pastes.contrasts import contrast_in
from llmortem.readers.pastes.lines import Line
from llmortem.readers.pastes.sentences import Sentence, asserted, lead_of, stage_logged, stage_said, title_of
from llmortem.text.secrets import mask_secrets

_PART_OF_COMMAND = re.compile(r"""^(?:- )?["']?--[\w-]+(?:[ =]\S+)?$|\\$|(?: --[\w-]+(?:[ =]\S+)?){3}""")
_PROPOSAL = re.compile(
    r"(?i)^\W*(?:feat\w*|RFC|docs?|roadmap|tracking|proposal|new model)\s?[\]:]"
    r"|^(?:\[(?!bug)[^\]]*\]:? ?)+(?:add|support|implement|optimi[sz]e|improve|reduce|remove|refactor)\b"
    r"|^(?:perf|feat|fix|chore)\(\w+\):"
    r"|^(?!\[bug).*\b(?:plan|roadmap|proposal|improvements?|optimizations?)\b(?! stream)"
)
_QUESTION = re.compile(
    r"(?i)^(?:\[[^\]]*\]:? ?)*\W*(?:how (?:to|do|does|can|should|would)\b|(?:does|will|would) the\b"
    r"|(?:does|do|can|could|will|would|should|is (?:it possible|there an?y? way)|what (?:if|happens))\b.*\?\W*$)"
)
_ABOUT_SPEED = re.compile(r"(?i)\[perf")
_ALL_IS_WELL = re.compile(r"(?i)\b(?:is|are|was) (?:high|good|fine|normal|ok|great|fast|correct)\W+(?:and|but)\b")
_FIGURES = re.compile(r"generation throughput|^\W*(?:Mean|Median|P99) TTFT|Maximum request concurrency")
# The first sentence has one vote, and this one has half: people go on to what they tried and what they suspect.
_HALF_VOTE_AT = 6
_VOTES_OF_TOPIC, _VOTES_OF_ANSWER, _VOTES_OF_LOG_LINE = 2.0, 1.5, 0.7
_LONGEST_QUOTE = 100


class Complaint(NamedTuple):
    line: int
    symptom: DescribedSymptom
    quote: str = ""
    """The few words of a sentence that show it."""

    @property
    def message(self) -> str:
        return f"{self.symptom.message}: “{self.quote}”." if self.quote else f"{self.symptom.message}."


def find_complaint(
    sentences: list[Sentence], answers: list[Line], printed: list[Line], whole: str = ""
) -> Complaint | None:
    # A piece of a command may hold words such as `--watchdog-timeout`.
    sentences = [sentence for sentence in sentences if not _PART_OF_COMMAND.search(sentence.text)]
    if (not sentences and not answers) or (sentences and _PROPOSAL.search(sentences[0].text)):
        return None
    title, printed = title_of(sentences), printed if sentences else []
    figures = {found[0]: line for line in printed if (found := _FIGURES.search(line.text[:400]))}
    report = _Report(
        title=[sentence for sentence in title if not _QUESTION.search(sentence.text)],
        body=[sentence for sentence in sentences[len(title) :] if not _QUESTION.search(sentence.text)],
        answers=answers,
        printed=printed,
        everything="\n".join([*(s.text for s in sentences), *(line.text for line in (*answers, *figures.values()))]),
        stage=stage_said(title) or stage_logged(printed) or stage_said(sentences),
        sentences=sentences,
        headlines=title,
        whole=whole or "\n".join(sentence.text for sentence in sentences),
    )
    lead = [said for said in lead_of(sentences) if re.search(spelled_out("(?i)<<amiss>>"), said.text)]
    complaint = report.complaint()
    if complaint is None or complaint.symptom.cause == "unknown":
        # A report of a failure has its error for that, and these sentences would name it far too loosely.
        again = replace(report, headlines=title + lead).complaint()
        complaint = again if again and again.symptom.effect == "notice" else complaint
    stating = [sentence for sentence in lead if complaint and sentence.line == complaint.line]
    return complaint and replace(report, headlines=title + stating).refined(complaint)


@dataclass(frozen=True)
class _Report:
    title: list[Sentence]
    body: list[Sentence]
    answers: list[Line]
    printed: list[Line]
    everything: str
    stage: Stage | None
    sentences: list[Sentence]
    whole: str
    headlines: list[Sentence]
    """The sentences in which a symptom's `titled` patterns count."""

    @cached_property
    def suspect(self) -> str:
        return next(iter(contrast_in(self.sentences).blamed), "")

    def complaint(self) -> Complaint | None:
        symptoms = [symptom for symptom in described_symptoms() if not symptom.only_refines]
        telling = [symptom for symptom in symptoms if not symptom.is_vague]
        vague = [symptom for symptom in symptoms if symptom.is_vague]
        if titled := next(self._said(telling, self.title), None):
            return titled
        if any(_ABOUT_SPEED.match(sentence.text) for sentence in self.title):
            # The failures that such a report mentions are not what it is about.
            telling = [symptom for symptom in telling if symptom.effect == "notice"]
        # A sentence may quote a marker only to explain it, so a quotation outranks only the vague symptoms.
        sentences = [*self.title, *self.body]
        quotes = [Line(s.line, quote) for s in sentences for quote in re.findall(r'`[^`]+`|"[^"]+"', s.text)]
        return (
            _elected(list(self._votes(telling, [symptom for symptom in vague if symptom.is_topic])))
            or next(self._found(telling, [], quotes, []), None)
            or next(self._found(vague, sentences, self.answers, self.printed), None)
        )

    def refined(self, found: Complaint) -> Complaint:
        """The first symptom that says more. One without patterns needs only its conditions, and keeps the quotation."""
        for finer in (symptom for symptom in described_symptoms() if found.symptom.cause in symptom.refines):
            if not finer.has_patterns and self._allows(finer):
                return found._replace(symptom=finer)
            if better := next(self._found([finer], [*self.title, *self.body], self.answers, self.printed), None):
                return better
        return found

    def _votes(
        self, telling: list[DescribedSymptom], topics: list[DescribedSymptom]
    ) -> Iterator[tuple[Complaint | None, float]]:
        yield next(self._said(topics, self.title), None), _VOTES_OF_TOPIC
        for at, sentence in enumerate(self.body):
            yield next(self._said(telling, [sentence]), None), _HALF_VOTE_AT / (_HALF_VOTE_AT + at)
        yield next(self._found(telling, [], self.answers, []), None), _VOTES_OF_ANSWER
        yield next(self._found(telling, [], [], self.printed), None), _VOTES_OF_LOG_LINE

    def _found(
        self, symptoms: Iterable[DescribedSymptom], said: list[Sentence], shown: list[Line], logged: list[Line]
    ) -> Iterator[Complaint]:
        for symptom in symptoms:
            yield from self._said([symptom], said)
            for patterns, lines in ((symptom.shown, shown), (symptom.logged, logged)):
                line = next((line for line in lines if _fits(patterns, line.text)), None)
                if line and self._allows(symptom):
                    yield Complaint(line.number, symptom)

    def _said(self, symptoms: Iterable[DescribedSymptom], sentences: list[Sentence]) -> Iterator[Complaint]:
        for symptom in symptoms:
            for sentence in sentences:
                patterns = symptom.said + (symptom.titled if sentence in self.headlines else ())
                quotes = (_quotation(pattern, sentence) for pattern in patterns)
                if (quote := next((quote for quote in quotes if quote is not None), None)) is not None:
                    if self._allows(symptom):
                        yield Complaint(sentence.line, symptom, quote)
                    break

    def _allows(self, symptom: DescribedSymptom) -> bool:
        return (
            symptom.stage in (None, self.stage)
            and (not symptom.blames or re.fullmatch(symptom.blames, self.suspect) is not None)
            and re.search(symptom.beside, self.everything, re.IGNORECASE) is not None
            and not re.search(symptom.unless, self.everything, re.IGNORECASE)
            and all(re.search(part, self.whole, re.IGNORECASE) for part in symptom.pasted.split(BOTH))
        )


def _elected(votes: list[tuple[Complaint | None, float]]) -> Complaint | None:
    totals = Counter[str]()
    for found, weight in votes:
        if found:
            totals[found.symptom.cause] += weight  # type: ignore[assignment]
    winner = max(totals, key=totals.__getitem__, default=None)
    return next((found for found, _ in votes if found and found.symptom.cause == winner), None)


def _quotation(pattern: str, sentence: Sentence) -> str | None:
    """None unless the sentence asserts each part of the pattern. Else the words that do, without what they quote."""
    found: list[re.Match[str]] = []
    for part in pattern.split(BOTH):
        if (match := re.search(f"(?ai){part}", sentence.text)) is None:
            return None
        found.append(match)
    # The "not" of "not parsed tool calls" is the complaint itself.
    is_about_a_lack = len(found) > 1 and any(re.match(r"(?i)(?:can)?not?\b|n.t\b", match[0]) for match in found)
    if not is_about_a_lack and not all(any(asserted(f"(?ai){part}", [sentence])) for part in pattern.split(BOTH)):
        return None
    spans = sorted(match.span() for match in found if match[0])
    # "Throughput is high and latency is low" pairs words of two clauses.
    if (turn := _ALL_IS_WELL.search(sentence.text)) and spans[0][0] < turn.end() <= spans[-1][0]:
        return None
    start, end = min(start for start, _ in spans), max(end for _, end in spans)
    words = [word for word in re.finditer(r"\S+", sentence.text) if word.end() > start and word.start() < end]
    text = " ".join(word[0] for word in words)
    # A secret is known by the name before it, which may lie outside these words.
    if len(words) == 0 or (len(spans) == 1 and text.startswith("[")) or mask_secrets(sentence.text) != sentence.text:
        return ""
    text = re.sub(r"""(?<!\w)(?:"[^"]{20,}(?:"|$)|'[^']{20,}(?:'|$)|“[^”]*(?:”|$))""", "…", text.replace("**", ""))
    if len(text) > _LONGEST_QUOTE:
        text = " … ".join(sentence.text[start:end][: _LONGEST_QUOTE // 2] for start, end in spans)
    return text.strip(" .,;:")


def _fits(patterns: tuple[str, ...], text: str) -> bool:
    return any(re.search(pattern, text) for pattern in patterns)


def shows_a_symptom(text: str) -> bool:
    """Whether a text looks like a bad answer, whatever is said about it."""
    return any(_fits(symptom.shown, text) for symptom in described_symptoms() if not symptom.beside)
