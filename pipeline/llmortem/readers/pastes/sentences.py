"""A person's own sentences, and the stage that they are about."""

import re
from collections.abc import Iterator
from itertools import accumulate, groupby, islice
from typing import NamedTuple

from llmortem.catalog.reading import Stage
from llmortem.readers.pastes.lines import Line

# A manual or a README mentions every symptom, and reports none.
_MOST_CHARS_OF_REPORT = 8000
_LONGEST_PARAGRAPH = 2000
_SENTENCES_OF_LEAD = 3
ISSUE_TITLE = r"(?i:^(?:# )?\[(?:bug|perf|usage|installation|misc)\w*[\] ])"
_ISSUE_HEADING = re.compile(r"(?i)#+ \W*(?:describe the bug|your current environment|(?:steps to )?reproduc\w+\s*$)")
_TEMPLATE = re.compile(
    r"\s*(?:- \[[ xX]\] |#{3,} |</?(?:details|summary|img)|_No response_|.{0,30}output of .{0,16}collect_env"
    r"|I want to run inference of a \[specific|(?:Hi|Hello|Hey)(?: \w+){0,2}\W*$)"
)
# A listing of the environment, a field of JSON or a line of code, pasted without a fence.
_LISTING = re.compile(
    r"[\w ()-]{2,40}(?: {3,}: |: {4,})|\[(?:pip3?|conda)\] |={10,}\s*$|Vulnerability |/\S+$|GPU\d+\s+(?:X|NV\d|SYS|PIX)"
    r'|\s*"\w+": (?:null|\S+,)\s*,?$|\s*[\w.\[\]]+ = [\w.]+[(\[]'
)
_BARE_DENIAL = re.compile(r"(?i)\b(does|do|did|is|are|was|ca|wo|could)nt\b")
_END = re.compile(r"(?<=[.!?;])\s+(?=[A-Z`*(]|vLLM|v?\d\.)|(?<=。)")
_STATEMENT = re.compile(r"^(?![-*|] ?\w[\w ]*: )(?:.*?(?: [a-z']+){3}|.*[\u4e00-\u9fff]{6})")
_BANNER = re.compile(r"^(?:\W|[A-Z]\w+ing\b|\w+(?: \w+)?: )|(?:\.\.\.|…)$|\b(?:may|might|will|can) take\b")
_DENIAL = re.compile(
    r"(?i)(?:\b(?:no|not|never|without|nor|neither|avoids?|prevents?|rules? out|instead of|rather than)|n't)"
    r"(?:\W+(?!(?:when|while|if|after|but|because|work(?:ing)? with)\b)\w+){0,2}\W*$"
)
_STAGES: dict[Stage, str] = {
    "serving": r"(?i)under (?:\w+ ){0,2}(?:load|concurrency|traffic)|\b(?:requests?|queries)\b"
    r"|(?:first|a|one|every|any|long|concurrent) (?:\w+ )?prompts?\b"
    r"|for a while|after (?:\w+ ){1,4}(?:minutes|hours|days)|at runtime|randomly|intermittent|occasionally"
    r"|(?:during|while) (?:inference|decod|serving|gener|prefill|bench)"
    r"|mid-(?:generation|stream)|(?:after|once) the \w+ is (?:up|ready)"
    r"|in production|starts (?:up )?(?:fine|normally|successfully)",
    "starting": r"(?i)\bstart-?up\b|(?:not|n't|never|fail\w* to|unable to|cannot) (?:start|come up|load|launch|init)"
    r"|(?:at|on|during|while|when) (?:\w+ ){0,2}(?:start|launch|load|init|build|boot|warm|profil)|^Loading\b|启动",
}
_LOGGED_STAGES: dict[Stage, str] = {
    "serving": r'generation throughput|#running-req|"POST /|startup complete|Processed prompts|(?:Added|Received) req',
    "starting": r"using nccl==|Init torch distributed|Load weight|to load model|Loading \w+ checkpoint"
    r"|Captur\w+ \w+ graph|Dynamo bytecode|torch.compile t|Initializing an? (?:V\d )?LLM engine|core engine proc"
    r"|placement group|world_size=|NCCL INFO|model weights format",
}


class Sentence(NamedTuple):
    line: int
    text: str


def sentences_of(prose: list[Line]) -> list[Sentence]:
    """Without an issue template's own words. A paragraph that was wrapped by hand is joined first."""
    written = [line for line in prose if line.text.strip() and not _TEMPLATE.match(line.text)]
    written = [line for line in written if len(line.text) <= _LONGEST_PARAGRAPH and not _LISTING.match(line.text)]
    if sum(len(line.text) for line in written) > _MOST_CHARS_OF_REPORT:
        lengths = accumulate(len(line.text) for line in written)
        opening = [line for line, chars in zip(written, lengths, strict=True) if chars <= _MOST_CHARS_OF_REPORT]
        is_issue = re.match(ISSUE_TITLE, written[0].text) or any(_ISSUE_HEADING.match(line.text) for line in prose)
        written = opening if is_issue else []
    found: list[Sentence] = []
    for _, run in groupby(enumerate(written), lambda pair: pair[1].number - pair[0]):
        for at, (_, line) in enumerate(run):
            first, *rest = _END.split(_plain(line.text))
            if at and first[0].islower() and found[-1].text[-1:].isalnum():
                found[-1] = Sentence(found[-1].line, f"{found[-1].text} {first}")
            else:
                rest.insert(0, first)
            found += [Sentence(line.number, text) for text in rest if text]
    return found


def _plain(text: str) -> str:
    """Without Markdown's bold marks and the addresses of its links, and with the apostrophe that "doesnt" lacks."""
    text = re.sub(r"(?<=\w)\*\*|\*\*(?=\w)", "", text.strip().removeprefix("# "))
    return _BARE_DENIAL.sub(r"\1n't", re.sub(r"\[([^\[\]]{1,200})\]\(http\S{1,500}?\)", r"\1", text))


def without_banners(sentences: list[Sentence]) -> list[Sentence]:
    """For bare text among log lines. A script announces its steps there, in words that a complaint has too."""
    return [said for said in sentences if re.match(ISSUE_TITLE, said.text) or not _BANNER.search(said.text)]


def asserted(pattern: str, sentences: list[Sentence]) -> Iterator[tuple[Sentence, re.Match[str]]]:
    """The matches that no denial stands before, as one does in "there is no OOM"."""
    for sentence in sentences:
        for found in re.finditer(pattern, sentence.text):
            if not _DENIAL.search(sentence.text[max(found.start() - 40, 0) : found.start()]):
                yield sentence, found


def title_of(sentences: list[Sentence]) -> list[Sentence]:
    """People say first what is wrong, and later also what they tried and what they ruled out."""
    return [sentence for sentence in sentences if sentence.line == sentences[0].line]


def lead_of(sentences: list[Sentence]) -> list[Sentence]:
    """The first whole sentences below the title, in which people say the same again at more length."""
    below = sentences[len(title_of(sentences)) :]
    return list(islice((said for said in below if _STATEMENT.search(said.text)), _SENTENCES_OF_LEAD))


def stage_said(sentences: list[Sentence]) -> Stage | None:
    parts = (title_of(sentences), sentences)
    return next((stage for part in parts for stage, words in _STAGES.items() if any(asserted(words, part))), None)


def stage_logged(printed: list[Line]) -> Stage | None:
    """By the first block that shows one. A later block is often the run that worked."""
    texts = ("\n".join(line.text[:400] for line in block) for _, block in groupby(printed, lambda line: line.block))
    return next((stage for text in texts for stage, signs in _LOGGED_STAGES.items() if re.search(signs, text)), None)
