"""Tells what a person wrote from what a program printed. Prose is dropped, since its guesses are no evidence."""

import re
from itertools import groupby

from llmortem.readers.logs.sniff import is_error_line, is_log_line, is_output_line
from llmortem.readers.pastes.lines import Line

MARKDOWN = r"^[> ]*(?:```|~~~\w*$|</?(?:details|summary|pre)>|#{2,4} \S|- \[[ xX]\] )"
SIGNS = rf"{MARKDOWN}|^> "
_FENCE = re.compile(r" *(?:```+|~~~+(?=\w*$)|</?pre>)(?:[\w+-]{1,12}\s*$)?")
PERSONAL = re.compile(
    r"\b(?:I|[Mm]y|[Oo]ur|[Hh]i|[Hh]ello|[Hh]ey|[Tt]hanks?|any(?:one|body))\b(?!/)|\?\s*$|[\u4e00-\u9fff]"
)
_INLINE_ERROR = re.compile(r"(?<![\w.])(?:[\w.]*(?:Error|Exception)|CUDA error|NCCL error): [^`]{4,}")
_FAILURE_WORDS = re.compile(
    r"(?i)\b(?:errors?|exception|fail(?:ed|ure|s)|fatal|cannot|can't|couldn't|could not|unable to|invalid|unsupported"
    r"|unrecognized|undefined symbol|not (?:supported|found|available|installed|enough|compatible|divisible|allowed)"
    r"|no (?:such|available|space|module|kernel image)|out of memory|timed out|denied|refused|exceed(?:s|ed)|mismatch"
    r"|(?:larger|longer|greater|less) than|too (?:old|long|large|many|small)|must be|insufficient|already in use"
    r"|does not (?:support|exist|match|recognize)|has no attribute|died|illegal|maximum context length)\b"
)
_MOST_LINES_OF_LONE_ERROR = 4


def mark_blocks(lines: list[Line]) -> None:
    """Number the blocks, and remove Markdown's fences, quotation marks and indentation from their lines."""
    block = 0
    for line in lines:
        text = re.sub(r"^(?:> ?){1,4}", "", line.text)
        if fence := _FENCE.match(text):
            block, text = block + 1, text[fence.end() :]
        line.block = block
        if text.rstrip().endswith("```"):
            block, text = block + 1, text.rstrip().rstrip("`")
        line.text = quoted[2] if (quoted := re.fullmatch(r"(`|\*\*)([^`]+)\1\s*", text)) else text
    for _, group in groupby(lines, lambda line: (line.block, line.indent > 0 or not line.text.strip())):
        _dedent([line for line in group if line.text.strip()])


def _dedent(lines: list[Line]) -> None:
    indent = min((line.indent for line in lines), default=0)
    outermost = (line.text[indent:] for line in lines if line.indent == indent)
    if indent and any(is_log_line(text) for text in outermost):
        for line in lines:
            line.text = line.text[indent:]


def without_prose(lines: list[Line], *, is_markdown: bool) -> list[Line]:
    """What programs printed. If that shows no failure, then also the error that the person quotes in a sentence."""
    kept: list[Line] = []
    for block, group in groupby(lines, lambda line: line.block):
        is_output, follows_gap = not is_markdown, True
        for line in group:
            if is_output_line(line.text):
                is_output = True
            elif block % 2 == 0 and (re.match(MARKDOWN, line.text) or _is_remark(line, follows_gap, lines[-1])):
                is_output = False
            if is_output:
                kept.append(line)
            follows_gap = not line.text.strip()
        # A traceback does not go on in the next block.
        if kept and is_markdown:
            kept.append(Line(kept[-1].number, ""))
    if any(is_error_line(line.text) or is_log_line(line.text) for line in kept):
        return kept
    quoted = quoted_errors(lines)
    numbers = {line.number for line in quoted}
    return sorted([*(line for line in kept if line.number not in numbers), *quoted], key=lambda line: line.number)


def _is_remark(line: Line, follows_gap: bool, last: Line) -> bool:
    return (follows_gap or line is last) and not line.indent and bool(PERSONAL.search(line.text[:2000]))


def quoted_errors(lines: list[Line]) -> list[Line]:
    inline = [(line, _INLINE_ERROR.search(line.text[:2000])) for line in lines if line.block % 2 == 0]
    if found := [Line(line.number, error[0].strip(), level="ERROR") for line, error in inline if error]:
        return found
    blocks = [list(group) for _, group in groupby(lines, lambda line: line.block)]
    for block in blocks if len(blocks) == 1 else [block for block in blocks if block[0].block % 2]:
        written = [line for line in block if line.text.strip()]
        if _is_lone_error([line.text for line in written]):
            text = "\n".join(line.text.strip() for line in written)
            found += [Line(written[0].number, text, level="ERROR"), *(Line(line.number, "") for line in written[1:])]
    return found


def _is_lone_error(texts: list[str]) -> bool:
    """Whether a few lines read like an error's message, pasted without its type or header."""
    if not 0 < len(texts) <= _MOST_LINES_OF_LONE_ERROR or re.match(r"""\s*(?:[#{\[<-]|\w+ ?=|[Ww]e )""", texts[0]):
        return False
    text = " ".join(texts)[:2000]
    is_explanation = PERSONAL.search(text) or re.search(r"\b(?:occurs|happens|seems|probably|usually|maybe)\b", text)
    return bool(_FAILURE_WORDS.search(text)) and len(text.split()) > 2 and not is_explanation
