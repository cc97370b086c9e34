"""An error about a request, with its type, frames and wording, and without the values that it quotes.

A quoted value is masked unless it is known to be a program's own: an id, another error, or a name, flag or path
that is made of known words. Masking twice changes nothing more.
"""

import re

from llmortem.text.secrets import MASK
from llmortem.text.vocabulary import has_only_known_words

# A frame and its source lines are the program's. A SyntaxError's frame has no function, and shows the parsed text.
_FRAME = r'^[ |]*File "[^"\n]+", line \d+, in [^\n]*(?:\n[ |]{4}(?![ |]*File ")[^\n]*)*|File "[^"\n]+", line \d+'
_PARSED_SOURCE = re.compile(r'(File "<\w+>", line \d+\n[ |]{4})[^\n]+')
# A string that was cut short runs to the end of its exception. An apostrophe neither opens nor closes one.
_EXCEPTION_END = r"\Z|\n[\s|]*(?:Traceback|During handling|The above exception|File )"
_STRING = (
    r"""(?<![A-Za-z0-9_\\])(?P<open>b?(?P<quote>'{3}|\x22{3}|\\*+['"]))(?P<value>(?s:.*?))"""
    rf"""(?P<close>(?<!\\)(?P=quote)(?![A-Za-z])|(?={_EXCEPTION_END}))"""
)
# These quote modules and commands.
_ABOUT_PROGRAMS = r"\b(?:ModuleNotFound|Import|CalledProcess)Error: [^\n]*|^(?:nvcc|ptxas|gcc)\b[^\n]*"
_CODE = r"(?P<ticks>`{3}|`)(?P<code>(?<=```)(?s:.*?)(?=```|\Z)|[^`\n]*)(?P<end>(?P=ticks)?)"
_PIECE = re.compile(rf"(?m){_FRAME}|{_ABOUT_PROGRAMS}|{_STRING}|{_CODE}")
# In backticks, a program quotes a name, a command or a setting.
_COMMAND = re.compile(r"\S{0,60}|(?:--|pip |uv |vllm |hf |\w+ ?[=:(]).{0,100}")
# What follows these is the name of something in the program, or of a model.
_NAMES_A_PART = re.compile(r"(?i)\b(?:attribute|argument|module|class|variable|model|adapter|operator):? $")
_MEDIA_ENDING = r"\.(?i:png|jpe?g|gif|webp|bmp|tiff?|heic|wav|mp[34]|m4a|flac|ogg|webm|mov|avi|mkv|pdf|docx?)\b"
_LABEL = "(?i:prompt|text|content|regex|pattern|arguments): "
MAY_QUOTE = rf"""(?:^|[^A-Za-z])b?['"]|[<\[“‘«「`]|://|{_MEDIA_ENDING}|{_LABEL}"""
"""A quick test for polars, which lets most errors skip `mask_quoted_values`."""
# What follows one of these is a user's, though it has no quotes.
_UNQUOTED = (
    r"""(?:<tool_call>|<function=|<think>|\[TOOL_CALLS\]|\[INST\]|<\|im_start\|>|[“‘«「]) ?(?=[^\s'"`])"""
    rf"""|(?<![\w'"]){_LABEL}(?![\d'"\[{{])"""
)
_LONG_NUMBER = re.compile(r"""(['"]: ?)\d{9,}""")
_KEYWORD = re.compile(r"(\w+)=[\[({ ]*$")
_SAME_FIELD = re.compile(r"[\s:,\[(\d]*")
_BEFORE_ERROR = re.compile(r"(?i)(?:error|exception|warning)[ (]$|\(\d+, $")
_WORDING_FIELDS = re.compile(r"msg|message|errors?|err_msg|error_message|detail|reason")
_NAME_FIELDS = re.compile(
    r"type|code|param|loc|status|role|object|format|tool_choice|model|(?:model|lora)_(?:name|path)|_?backend|dtype"
    r"|device|modality|method|host|remote_host|url|mm_hash(?:es)?|finish_reason|\w*req(?:uest)?_ids?|rids?"
)
_PROGRAM_WORD = re.compile(
    r"""[a-z_]{1,24}(?:[._-][a-z_]+|[A-Z][a-z]+)*\d{0,2}   # a field, a module, a host or a keyword of a schema
      | _?(?:[A-Z]+[a-z]+\d?){2,}[A-Z]* | [A-Z]+(?:_[A-Z]+)+  # a class or a variable
      | --[\w-]+ | /[\w./-]+ | [\w.-]+/[\w.-]+              # a flag, a path or a model
    """,
    re.VERBOSE | re.ASCII,
)
_NO_TEXT = re.compile(r"(?:(?:chat)?cmpl-|resp_)[\w-]+|<[\w|/]+>|\W{0,3}|-?[\d.]{1,6}|.", re.ASCII)
_LONG_DIGITS = re.compile(r"\d{6}")
_MEDIA_FILE = re.compile(
    rf"""(?<=file://)[^\s'"]*[^\s'"),.:]|(?<![^\s=(])(?!\w+://)[^\s'"=(]{{1,300}}{_MEDIA_ENDING}"""
)
_FIELD_NAME = re.compile(r"[\w$./-]{1,100}", re.ASCII)
# The path of a request's image or file may name a person. That of the API does not.
_URL_PATH = re.compile(r"""(https?://[^/\s'"]++/)(?![^\s'"]{0,80}\bv1/)[^\s'"]*[^\s'"),.:]""")
_LONGEST_WORD = 200
_DEEPEST_ERROR = 4
# Shorter stretches of a prompt are in an error's own words by chance.
_SHORTEST_ECHO = 16
_WORD_START = re.compile(r"\b\w|[^\x00-\x7f]")
_MESSAGE_START = re.compile(r"""(?:^|message['"]: ?['"])$""")
_SEARCHED_CHARS = 2000


def mask_quoted_values(error: str, depth: int = 0) -> str:
    error = _LONG_NUMBER.sub(rf"\1{MASK}", _PARSED_SOURCE.sub(rf"\1{MASK}", error))
    pieces, done, field = [], 0, None
    for found in _PIECE.finditer(error):
        between, done = error[done : found.start()], found.end()
        pieces.append(_without_unquoted(between))
        is_part = _NAMES_A_PART.search(between[-20:]) is not None or error.startswith(" object", done)
        if (code := found["code"]) is not None:
            is_kept = _COMMAND.fullmatch(code) and ((is_part and " " not in code) or _is_known(code))
            pieces.append(found[0] if is_kept else found["ticks"] + MASK + found["end"])
            continue
        if (value := found["value"]) is None:
            pieces.append(found[0])
            continue
        if keyword := _KEYWORD.search(between[-60:]):
            field = keyword[1]
        elif not _SAME_FIELD.fullmatch(between):
            field = None
        is_in_object = between.rstrip().endswith(("{", ","))
        if is_in_object and error.startswith(":", done) and _FIELD_NAME.fullmatch(value):
            field = value
        elif _WORDING_FIELDS.fullmatch(field) if field else _BEFORE_ERROR.search(between[-20:]):
            value = mask_quoted_values(value, depth + 1) if depth < _DEEPEST_ERROR else MASK
        elif not (is_part and not field and _FIELD_NAME.fullmatch(value)) and not _is_programs_own(value, field):
            value = MASK
        pieces.append(found["open"] + value + found["close"])
    return _URL_PATH.sub(rf"\1{MASK}", "".join([*pieces, _without_unquoted(error[done:])]))


def _is_programs_own(value: str, field: str | None) -> bool:
    if field and value:
        return _NAME_FIELDS.fullmatch(field) is not None and " " not in value and value.isascii()
    is_name = len(value) < _LONGEST_WORD and _PROGRAM_WORD.fullmatch(value) and _is_known(value)
    return bool(is_name or _NO_TEXT.fullmatch(value))


def _is_known(value: str) -> bool:
    return has_only_known_words(value) and not _LONG_DIGITS.search(value) and not re.search(_MEDIA_ENDING, value)


def _without_unquoted(text: str) -> str:
    return re.sub(rf"({_UNQUOTED}).+", rf"\1{MASK}", _MEDIA_FILE.sub(MASK, text))


def possible_echoes(error: str) -> list[tuple[int, str]]:
    """Each place at which an echo could begin, with the text that the prompt would then hold."""
    starts = (word.start() for word in _WORD_START.finditer(error, 0, _SEARCHED_CHARS))
    return [(start, error[start : start + _SHORTEST_ECHO]) for start in starts if start + _SHORTEST_ECHO <= len(error)]


def mask_echoes_of(prompt: str, error: str) -> str:
    """The error without the stretches that repeat the prompt, quoted or not."""
    spans: list[list[int]] = []
    for start, opening in possible_echoes(error):
        if opening in prompt:
            end = start + len(opening)
            while end < min(len(error), start + 3 * _SHORTEST_ECHO) and error[start : end + 1] in prompt:
                end += 1
            if spans and start <= spans[-1][1]:
                spans[-1][1] = max(end, spans[-1][1])
            else:
                spans.append([start, end])
    for start, end in reversed(spans):
        # An agent may send an earlier error back in its prompt. A message that is repeated from its start is that.
        if not _MESSAGE_START.search(error[:start]):
            rest = "" if end >= _SEARCHED_CHARS else error[start + len(error[start:end].rstrip("\"'}],\\")) :]
            error = error[:start] + MASK + rest
    return error
