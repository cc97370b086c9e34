"""Finds a model's answer where a paste shows its bare text, or only a piece of the response around it."""

import json
import re
from itertools import groupby

from llmortem.readers.base import PYTHON_STRING
from llmortem.readers.logs.sniff import is_output_line
from llmortem.readers.pastes.complaints import shows_a_symptom
from llmortem.readers.pastes.lines import Line, clear
from llmortem.readers.pastes.prose import is_code
from llmortem.readers.traces.reprs import parse_printed

_INTRODUCES_ANSWER = re.compile(
    r"(?i)\b(?:answers?|outputs?|responses?|repl(?:y|ies)|completions?|generat\w+|text|content|actual|observed|returns"
    r"|produces|emits)\b|输出|回答"
)
_INTRODUCES_OTHER = re.compile(
    r"(?i)\b(?:expected|correct|should|collect_env|check_env|environment|script|code|command|prompt|template|logs?"
    r"|error|traceback|benchmark\w*|config\w*|smi|pip|kubectl|docker|py-spy|lscpu)\b\W*(?:\w+\W+){0,3}$"
)
_LABELLED = re.compile(
    r"(?i)\W{0,4}(?:prompt: .*, )?(?:actual|observed|got|output|response|answer|assistant|generated text)"
    r"(?: (?:output|response|result|text))?\W{0,2}: *\W{0,2}?(?P<text>[^\s*].{3,})"
)
_IS_OF_RESPONSE = re.compile(r"""finish_reason|role\W+assistant|\b(?:reasoning(?:_content)?|tool_calls)["']? ?[:=]""")
_HAS_QUOTED_FIELD = re.compile(r"""\b(?:content|finish_reason|reasoning)["']? ?[:=] ?["']""")
_IS_OF_REQUEST = re.compile(r"\bmessages\W? ?[:=]")
_TABLE = re.compile(r"(?m)^ {0,40}[+|=-][+|= -]{20}|^\S.{0,60}: {4,}[\d.]+ *$|─{8}")
# A tokenizer's configuration lists every marker, and a rendered prompt opens with one.
_CONFIGURATION = re.compile(r"""_tokens?(?:_id)?["']:|chat_template|add_generation_prompt""")
_PROMPT = re.compile(r"\A[^\n]{0,80}?<\|(?:im_start|start|start_header_id)\|>system\b")
_MOST_CHARS = 100_000


def take_bare_answers(lines: list[Line]) -> list[Line]:
    """Each answer's text as one line, from a block that is introduced as one or after a label such as `Actual:`."""
    answers, introduction = [], ""
    blocks = [list(block) for _, block in groupby(lines, lambda line: line.block)]
    for block in blocks:
        written = [line for line in block if line.text.strip()]
        text = "\n".join(line.text for line in block).lstrip("\n")[:_MOST_CHARS]
        if not written or any(is_output_line(line.text) for line in written):
            introduction = written[-1].text if written else ""
        elif block[0].block % 2 == 0:
            labelled = [(line, found) for line in written if (found := _LABELLED.match(line.text))]
            answers += [Line(line.number, _unquoted(found["text"])) for line, found in labelled]
            introduction = written[-1].text[-200:]
        elif _is_answer(text, introduction):
            answers.append(Line(written[0].number, text))
            clear(block)
    return answers


def _is_answer(text: str, introduction: str) -> bool:
    if (
        _INTRODUCES_OTHER.search(introduction)
        or is_code(text)
        or any(sign.search(text) for sign in (_TABLE, _CONFIGURATION, _PROMPT, _HAS_QUOTED_FIELD))
    ):
        return False
    return bool(_INTRODUCES_ANSWER.search(introduction)) or shows_a_symptom(text)


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if text[0] == text[-1] and text[0] in "\"'`" else text


def as_response(answer: Line) -> Line:
    """The answer as the least response that holds it. Nothing says how it ended."""
    return Line(answer.number, _response({"content": answer.text}, None))


def contents_of(responses: list[Line]) -> list[Line]:
    """What the model wrote in each line of JSON, unless the lines hold a request's messages too."""
    texts = []
    for _, group in groupby(responses, lambda line: line.block):
        block = list(group)
        if not any(_IS_OF_REQUEST.search(line.text) for line in block):
            texts += [Line(line.number, _written(line.text[:_MOST_CHARS])) for line in block]
    return texts


def _written(text: str) -> str:
    """Thinking is left out unless it holds a call: it may discuss any marker."""
    thinking = _field("reasoning", text) or _field("reasoning_content", text) or ""
    call = thinking if re.search(r"</?\|?tool_call\|?>\s*$", thinking) else None
    return "\n".join(filter(None, (_field("content", text), _field("arguments", text), call)))


def from_pieces(lines: list[Line]) -> list[Line]:
    """Responses from the fields that can be made out in JSON or a printed object that someone has cut down."""
    responses = []
    for _, group in groupby((line for line in lines if line.text.strip()), lambda line: line.block):
        block = list(group)
        text = "\n".join(line.text for line in block)[:_MOST_CHARS]
        if not _IS_OF_RESPONSE.search(text) or _IS_OF_REQUEST.search(text) or "delta" in text:
            continue
        fields = {name: _field(name, text) for name in ("content", "reasoning_content", "reasoning", "finish_reason")}
        has_calls = re.search(r"tool_calls\W+\[\s*[{\w]", text)
        if re.search(r"""\bcontent["']? ?[:=]""", text) and any(fields.values()) and not has_calls:
            responses.append(Line(block[0].number, _response(fields, fields.pop("finish_reason"))))
    return responses


def _field(name: str, text: str) -> str | None:
    found = re.search(rf"""\b{name}["']? ?[:=] ?({PYTHON_STRING})""", text)
    try:
        return str(parse_printed(found[1].replace("\n", "\\n"))) if found else None
    except ValueError:
        return None


def _response(message: dict[str, str | None], finish_reason: str | None) -> str:
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish_reason}
    return json.dumps({"object": "chat.completion", "choices": [choice]})
