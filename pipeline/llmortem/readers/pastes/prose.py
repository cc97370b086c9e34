"""Tells what a person wrote from what a program printed. Of prose, only the words of a complaint are stored."""

import re
from itertools import groupby

from llmortem.catalog.described import QUOTED
from llmortem.catalog.matcher import current_matcher
from llmortem.catalog.reading import code_names, codes_in, deciding_exception
from llmortem.catalog.tracebacks import parse_error
from llmortem.readers.logs.errors import FRAME
from llmortem.readers.logs.sniff import is_log_line, is_output_line
from llmortem.readers.pastes.complaints import find_complaint
from llmortem.readers.pastes.lines import Line
from llmortem.readers.pastes.sentences import ISSUE_TITLE, Sentence, asserted, title_of

MARKDOWN = r"^[> ]*(?:```|~~~\w*$|</?(?:details|summary|pre)>|#{2,4} \S|- \[[ xX]\] )"
SIGNS = rf"{MARKDOWN}|^> "
_FENCE = re.compile(r" *(?:```+|~~~+(?=\w*$)|</?pre>)(?:[\w+-]{1,12}\s*$)?")
PERSONAL = re.compile(
    r"\b(?:I|[Mm]y|[Oo]ur|[Hh]i|[Hh]ello|[Hh]ey|[Tt]hanks?|any(?:one|body))\b(?!/)|\?\s*$|[\u4e00-\u9fff]"
)
_EXPLANATION = re.compile(
    r"(?i)\b(?:occurs|happens|seems|probably|usually|maybe|(?:crashes|fails|dies) with|(?:vllm|sglang) v?\d)"
)
_INLINE_ERROR = r"(?<![\w.])(?:[\w.]+(?:Error|Exception)|(?:CUDA|HIP|NCCL) error): [^`]{4,}|(?:CUDA|HIP) out of memory"
_STRAY_EXCEPTION = r"(?<![A-Za-z_.])[A-Za-z][\w.]+(?:Error|Exception): \S.*"
_OTHER_REPORT = re.compile(r"[-*] \W*(?:[\w/-]*#|https://github\.com/\S+/)\d{3,}")
_MENTIONS_ERROR = re.compile(r"\b(?:INFO|DEBUG|WARN\w*|except|print|raise|lambda|def)\b|[\x22'#]")
_QUOTATION = r'(?<!\w)`[^`]+`|(?<!\bf)"[^"]+"|“[^”]+”'
_FAILURE_WORDS = re.compile(
    r"(?i)\b(?:errors?|exception|fail(?:ed|ure|s)|fatal|cannot|can't|couldn't|could not|unable to|unsupported"
    r"|unrecognized|undefined symbol|not (?:supported|found|available|installed|enough|compatible|divisible|allowed)"
    r"|no (?:such|available|space|module|kernel image)|out of memory|timed out|denied|refused|exceed(?:s|ed)|mismatch"
    r"|(?:larger|longer|greater|less) than|too (?:old|long|large|many|small)|must be|insufficient|already in use"
    r"|does not (?:support|exist|match|recognize)|has no attribute|died|illegal|maximum context length"
    r"|timeout|timing out|OOM|assert(?:ion)?|abort(?:ed|ing)|fault|panicked|incompatible|not implemented)\b"
    # A benchmark prints its share of invalid answers.
    r"|\binvalid\b(?!: \d)"
)
_CODE = re.compile(
    r"(?m)^ {0,40}(?:import \w|from \S+ import |def \w+\(|class \w+[(:]|[\w.]+ = \S|(?:curl|pip|uv|docker|export|git) "
    r"|[+-]{3} \w|\{%|(?:PyTorch version|Python|OS) *: |(?:if|for|with|try)\b.*:$|services:$|apiVersion: )"
)
_LEVEL = re.compile(r"\b(?:INFO|DEBUG|WARNING|ERROR)\b[ :\]]")
_MOST_LINES_OF_LONE_ERROR, _MOST_LINES_OF_FENCED_ERROR = 4, 25


def mark_blocks(lines: list[Line]) -> None:
    """Number the blocks, and remove Markdown's fences, quotation marks and indentation from their lines."""
    block, cut_at = 0, _start_of_cut_block(lines)
    for at, line in enumerate(lines):
        text = re.sub(r"^(?:> ?){1,4}", "", line.text)
        block += at == cut_at
        if fence := _FENCE.match(text):
            block, text = block + 1, text[fence.end() :]
        line.block = block
        if text.rstrip().endswith("```"):
            block, text = block + 1, text.rstrip().rstrip("`")
        line.text = quoted[2] if (quoted := re.fullmatch(r"(`|\*\*)([^`]+)\1\s*", text)) else text
    for _, group in groupby(lines, lambda line: (line.block, line.indent > 0 or not line.text.strip())):
        _dedent([line for line in group if line.text.strip()])


def _start_of_cut_block(lines: list[Line]) -> int | None:
    """A copy may begin inside a fence. Its first fence then closes a block, and the ones that name a language open."""
    fences = [(at, line.text.strip()) for at, line in enumerate(lines) if line.text.lstrip().startswith("```")]
    if not fences or any(text != "```" for _, text in fences[::2]) or any(t.count("```") > 1 for _, t in fences):
        return None
    first = 1 if re.match(ISSUE_TITLE, lines[0].text) else 0
    before = [line.text for line in lines[first : fences[0][0]] if line.text.strip()]
    is_output = all(text.startswith((" ", "\t")) or is_output_line(text) for text in before[:1] + before[-1:])
    has_odd_fences = len(fences) % 2 or any(text != "```" for _, text in fences)
    return first if before and is_output and has_odd_fences else None


def _dedent(lines: list[Line]) -> None:
    indent = min((line.indent for line in lines), default=0)
    outermost = (line.text[indent:] for line in lines if line.indent == indent)
    if indent and any(is_log_line(text) for text in outermost):
        for line in lines:
            line.text = line.text[indent:]


def split_prose(lines: list[Line], *, is_markdown: bool) -> tuple[list[Line], list[Line]]:
    """What programs printed, and what the person wrote outside any fence."""
    printed, prose = list[Line](), list[Line]()
    has_fences = lines[-1].block > 0
    for block, group in groupby(lines, lambda line: line.block):
        is_output, has_begun, follows_gap = not is_markdown, False, True
        for line in group:
            if line is lines[0] and re.match(ISSUE_TITLE, line.text):
                is_output = False
            elif is_output_line(line.text):
                is_output = has_begun = True
            elif block % 2 == 0 and (re.match(MARKDOWN, line.text) or _is_remark(line, follows_gap, lines[-1])):
                is_output = False
            elif block % 2 == 0 and follows_gap and re.match(r"\S" if has_fences else r"[-*] \w+[\w ]*: ", line.text):
                # Someone who uses fences would have fenced an error of several paragraphs.
                is_output = False
            # An exception after a colon would be taken for the rest of that line.
            if is_output and (has_begun or not line.text.rstrip().endswith(":")):
                printed.append(line)
            # Without fences, what comes before the first known line may be either.
            if block % 2 == 0 and not (is_output and has_begun):
                prose.append(line)
            follows_gap = not line.text.strip()
        # A traceback does not go on in the next block.
        if printed and is_markdown:
            printed.append(Line(printed[-1].number, ""))
    return printed, prose


def _is_remark(line: Line, follows_gap: bool, last: Line) -> bool:
    return (follows_gap or line is last) and not line.indent and bool(PERSONAL.search(line.text[:2000]))


def is_code(text: str) -> bool:
    return bool(_CODE.search(text))


def without_other_errors(printed: list[Line], sentences: list[Sentence]) -> list[Line]:
    if not _is_about_no_error(sentences):
        return printed
    blocks = (list(block) for _, block in groupby(printed, lambda line: line.block))
    return [line for block in blocks if _is_from_server(block) for line in block]


def unread_errors(read: list[str], lines: list[Line], sentences: list[Sentence]) -> list[Line]:
    """The errors to add to those that were `read` as a log's, which may be cut short or only tell of a death."""
    if any(map(_is_known, read)):
        return []
    if any(map(_holds_exception, read)):
        # A log may hold only a later error, and the title the first.
        return _inline_errors(title_of(sentences), only_known=True)
    quoted = quoted_errors(lines, sentences)
    is_telling = any(_is_known(line.text) or _holds_exception(line.text) for line in quoted)
    return quoted if is_telling else _stray_exceptions(lines, sentences) or quoted


def _is_known(message: str) -> bool:
    error = parse_error(message)
    return bool(codes_in(error) or current_matcher().wordings_in(error.text))


def _holds_exception(message: str) -> bool:
    raised = deciding_exception(error := parse_error(message))
    return bool(raised and (raised.frames or " " in error.lines[raised.line]))


def _stray_exceptions(lines: list[Line], sentences: list[Sentence]) -> list[Line]:
    """The first exception in a report that stands behind a prefix of no known shape, or that a remark ran into."""
    if not any(re.match(ISSUE_TITLE, said.text) for said in sentences[:1]) or _is_about_no_error(sentences):
        return []
    for line in lines:
        found = re.search(_STRAY_EXCEPTION, line.text[:2000])
        if found and not _MENTIONS_ERROR.search(line.text[: found.start()]) and _holds_exception(found[0]):
            return [Line(line.number, found[0].strip(), level="ERROR", logger=QUOTED)]
    return []


def _is_about_no_error(sentences: list[Sentence]) -> bool:
    """A report of bad answers or of slowness quotes the errors of its client, and of other attempts."""
    title = title_of(sentences)
    found = None if any(asserted(r"(?i)error|exception|crash|\b[45]00\b", title)) else find_complaint(title, [], [])
    return bool(found and found.symptom.effect == "notice" and not found.symptom.is_vague)


def _is_from_server(block: list[Line]) -> bool:
    texts = [line.text[:600] for line in block]
    has_form = any(is_log_line(text) or re.search(FRAME, text) for text in texts)
    return has_form or bool(current_matcher().wordings_in("\n".join(texts)))


def quoted_errors(lines: list[Line], sentences: list[Sentence]) -> list[Line]:
    found: list[Line] = []
    blocks = [list(group) for _, group in groupby(lines, lambda line: line.block)]
    for block in blocks if len(blocks) == 1 else [block for block in blocks if block[0].block % 2]:
        written = [line for line in block if line.text.strip()]
        if _is_lone_error([line.text for line in written], is_fenced=len(blocks) > 1):
            text = "\n".join(line.text.strip() for line in written)
            found += [Line(written[0].number, text, level="ERROR"), *(Line(line.number, "") for line in written[1:])]
    comments = (line for line in lines if line.block % 2 and re.search(r"(?:^|\s)# ", line.text[:2000]))
    remarks = [Sentence(line.number, line.text[:2000].partition("# ")[2]) for line in comments]
    inline = _inline_errors(title_of(sentences))
    if not inline and _is_about_no_error(sentences):
        return found if _is_from_server(found) else []
    inline = inline or _inline_errors([said for said in (*sentences, *remarks) if not _OTHER_REPORT.match(said.text)])
    # Outside a fence, the words around an error are the person's.
    return (inline or found) if len(blocks) == 1 else (found or inline)


def _inline_errors(sentences: list[Sentence], *, only_known: bool = False) -> list[Line]:
    """The first of these that a sentence holds: an exception with its message, a known wording, a quoted failure."""
    known = current_matcher().wordings_in("\n".join(sentence.text for sentence in sentences))
    wordings = "|".join(map(re.escape, [*known, *code_names()]))
    is_known = rf"{wordings}|\b(?:torch\.)?OutOfMemoryError"
    for pattern in [is_known] if only_known else [_INLINE_ERROR, is_known, _QUOTATION]:
        found = [
            Line(sentence.line, error[0].strip(' `"“”'), level="ERROR", logger=QUOTED)
            for sentence, error in asserted(pattern, sentences)
            if pattern != _QUOTATION or (_FAILURE_WORDS.search(error[0]) and error[0].count(" ") > 2)
        ]
        if found:
            return list({line.number: line for line in reversed(found)}.values())
    return []


def _is_lone_error(texts: list[str], *, is_fenced: bool) -> bool:
    """Whether a few lines read like an error's message, pasted without its type or header."""
    if not 0 < len(texts) <= (_MOST_LINES_OF_FENCED_ERROR if is_fenced else _MOST_LINES_OF_LONE_ERROR):
        return False
    if sum(map(is_log_line, texts)) > 1 or re.match(ISSUE_TITLE, texts[0]):
        return False
    text = "\n".join(texts)[:4000]
    if is_code(text) or _LEVEL.search(text) or re.match(r"""\s*(?:[#{<|-]|\[\s*["{\n]|\w+ ?=|[Ww]e )""", text):
        return False
    if not is_fenced and (PERSONAL.search(text) or _EXPLANATION.search(text)):
        return False
    return bool(_FAILURE_WORDS.search(text)) and len(text.split()) > 2
