"""Printed SDK objects and exceptions. The text is parsed as a syntax tree and never evaluated."""

import ast
import re
import warnings
from typing import Any

_CLASSES = (
    r"(?:Parsed)?ChatCompletion(?:Chunk|Message)?|(?:Parsed)?Choices?|Completion|Response|Message|AIMessage|ModelResponse(?:Stream)?"
    r"|Response[A-Z]\w*Event|Raw[A-Z]\w*Event"
)
# Node prints an object's keys without quotes, and LangChain a message's fields without brackets or commas.
NODE_OBJECT = re.compile(
    r"\{\s{1,99}(?:id: '(?:chatcmpl|cmpl|resp|msg)[-_]|resource: \{\s{1,99}attributes: |traceId: ')"
)
_BARE_FIELDS = r"(?<![^\n])content=['\"]"
PRINTED_OBJECT = re.compile(
    rf"\b(?:{_CLASSES})(?:\[\w+\])?\((?=\s*\w+=|\s*$)|\{{'(?:id|choices|error|object)': "
    rf"|{NODE_OBJECT.pattern}|{_BARE_FIELDS}"
)
# A string that is cut short runs to the end. Otherwise each quote in it would start another search for its end.
_STRING = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
_STRING_OR_GAP = re.compile(rf"(?s)({_STRING})|(?<!,) (?=\w+=)")
_STRING_OR_TEMPLATE = re.compile(rf"(?s)({_STRING})|`((?:[^`\\]|\\.)*+)`?|\+(?=\n)")
PRINTED_ERROR = re.compile(
    r"^(?:\w+: )?((?:openai|anthropic|litellm|httpx|requests|aiohttp|asyncio)\.[\w.]*(?:Error|Timeout)\b.*"
    r"|(?:API\w+|BadRequest|InternalServer|RateLimit)Error\b.*|Error code: \d{3}\b.*)"
)
_ENUM = re.compile(r"<[\w.]+: ('[^']*'|\d+)>")


def parse_printed(text: str) -> Any:
    """The value of a printed object, with each constructor as a dict of its keywords. Raises ValueError."""
    if re.match(_BARE_FIELDS, text):
        text = "AIMessage(" + _STRING_OR_GAP.sub(lambda found: found[1] or ", ", text) + ")"
    elif NODE_OBJECT.match(text):
        # Without the `+` between its lines, a long string is Python too.
        text = _STRING_OR_TEMPLATE.sub(lambda found: found[1] or (_quoted(found[2]) if found[2] else ""), text)
    ends = (len(text), text.rfind(")") + 1, text.rfind("}") + 1)
    for candidate in dict.fromkeys([*(text[:end] for end in ends if end), _ENUM.sub(r"\1", text)]):
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(candidate.strip(), mode="eval")
            value = _value(tree.body)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        is_message = text.startswith("ChatCompletionMessage(")
        return {"choices": [{"message": value}]} if is_message else value
    raise ValueError("a printed object that is cut short or is not plain data")


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None):
            return node.value
        case ast.Constant(value=bytes() as data):
            return data.decode(errors="replace")
        case ast.Call():
            return {keyword.arg: _value(keyword.value) for keyword in node.keywords if keyword.arg}
        case ast.List() | ast.Tuple():
            return [_value(item) for item in node.elts]
        case ast.Dict():
            keys = (key.id if isinstance(key, ast.Name) else key and str(_value(key)) for key in node.keys)
            return {key: _value(value) for key, value in zip(keys, node.values, strict=True) if key}
        case ast.UnaryOp(op=ast.USub()) if isinstance(number := _value(node.operand), int | float):
            return -number
        case ast.Name(id="nan" | "inf"):
            return float(node.id)
        case ast.Name(id="true" | "false"):
            return node.id == "true"
    return None


def from_printed_error(text: str) -> dict[str, Any]:
    """`openai.BadRequestError: Error code: 400 - {...}` as a record with `status` and `error`."""
    found = re.search(r"Error code: (\d{3})(?: - (\{.*\}))?", text)
    if found is None:
        return {"error": text}
    try:
        return {"status": int(found[1]), "error": parse_printed(found[2]) if found[2] else text}
    except ValueError:
        return {"status": int(found[1]), "error": text}
