"""Reads a log that may be a paste: each step takes the lines that it understands, and the log reader gets the rest."""

import re
from dataclasses import replace
from itertools import groupby
from typing import Any

import polars as pl

from llmortem.catalog.described import OPENING
from llmortem.measures.likeness import likeness
from llmortem.readers.base import WALL_TIME, Chunk, Parsed
from llmortem.readers.logs.commands import Launch, launch_rows
from llmortem.readers.logs.errors import EXCEPTION_LINE, FRAME
from llmortem.readers.logs.headers import HEAD
from llmortem.readers.logs.kubernetes import PodLine
from llmortem.readers.logs.reader import plain_lines, read_lines, read_many_logs
from llmortem.readers.logs.records import REACH_LINES
from llmortem.readers.logs.sniff import is_engine_line, is_log_line, is_output_line
from llmortem.readers.pastes import answers, damage, facts, kubectl, launches, notebooks, prose, responses
from llmortem.readers.pastes.complaints import find_complaint, shows_a_symptom
from llmortem.readers.pastes.contrasts import clauses_of, went_well
from llmortem.readers.pastes.lines import Line
from llmortem.readers.pastes.sentences import ISSUE_TITLE, Sentence, sentences_of, title_of, without_banners
from llmortem.readers.pastes.wrapping import join_wrapped
from llmortem.readers.transcripts import read_transcript
from llmortem.settings import MIB
from llmortem.text.redact import keys_named_in

# A paste is read whole, line by line. Past this size a file is a plain log with, at most, a paste at its head.
PASTE_BYTES = 2 * MIB
_HEAD_LINES = 2000
_SIGNS = "|".join(step.SIGNS for step in (damage, kubectl, notebooks, responses, prose, launches))
_STARTS_ERROR = rf"{EXCEPTION_LINE}|{FRAME}|Traceback \(most|EngineCore "
# These describe a project, and mention symptoms that no server has.
_DOCUMENT = re.compile(r"(?i)(?:^|/)(?:readme|changelog|contributing|history|todo)[^/]*$")
_SERVING_TITLE = re.compile(
    rf"(?i){ISSUE_TITLE}|\b(?:CUDA|NCCL|ROCm|GPUs?|LoRA|MoE|MTP|fp8|AWQ|GPTQ|prefill"
    r"|KV.cache|(?:tensor|pipeline|data).parallel\w*|speculative|tool.call\w*"
    r"|reasoning.parsers?|TTFT|TPOT|flashinfer|xgrammar|structured output)\b"
)
_MOST_LINES_OF_PLAIN_REPORT = 40
_MOST_ERRORS = 200
_IS_ERROR = pl.col("kind").is_in(["error", "engine_death", "request_failed"])
_SCHEMA: dict[str, Any] = {
    "line": pl.Int64, "last_line": pl.Int64, "text": pl.String, "json_level": pl.String, "json_logger": pl.String,
    "origin": pl.String, "stamp": WALL_TIME, "stamp_clock": pl.String,
}  # fmt: skip


def read_log_or_paste(chunk: Chunk) -> Parsed:
    lines = plain_lines(chunk)
    if not chunk.is_last and lines.height <= REACH_LINES:
        # A later line could still continue any of these.
        return Parsed(state=chunk.state, unread_from=chunk.lines_before + 1)
    if chunk.lines_before or not _is_paste(lines["text"].head(_HEAD_LINES)):
        return read_lines(lines, chunk)
    if len(chunk.data) <= PASTE_BYTES:
        return _read_paste(lines, lines.clear(), chunk) if chunk.is_last else Parsed(state=chunk.state, unread_from=1)
    head = max(min(_HEAD_LINES, (lines["text"].str.len_bytes().cum_sum() <= PASTE_BYTES).arg_true().len()), 1)
    return _read_paste(lines.head(head), lines.slice(head), chunk)


def read_plain_logs(chunks: list[Chunk]) -> dict[str, Parsed]:
    """Read together those of these whole files that are no pastes, and return them by path."""
    logs = [(plain_lines(chunk), chunk) for chunk in chunks]
    logs = [(lines, chunk) for lines, chunk in logs if not _is_paste(lines["text"].head(_HEAD_LINES))]
    return {chunk.path: parsed for (_, chunk), parsed in zip(logs, read_many_logs(logs), strict=True)} if logs else {}


def names_a_server(texts: list[str]) -> bool:
    """Whether lines hold an engine's output or its launch, or a report that may say which server it is about."""
    signs = re.compile(rf"{launches.SIGNS}|{ISSUE_TITLE}|^```|^[^{{(]*\b(?i:vllm|sglang) v?\d")
    return any(is_engine_line(text.lstrip("> ")) or signs.search(text.partition('"')[0]) for text in texts)


def holds_paste(texts: list[str]) -> bool:
    """Whether lines of no other format show an error, a launch, kubectl's output, or a server's symptom."""
    signs = re.compile(f"{kubectl.SIGNS}|{notebooks.SIGNS}|{damage.SIGNS}|{launches.SIGNS}")
    lines = [Line(number, text) for number, text in enumerate(texts, 1)]
    prose.mark_blocks(lines)
    is_short_or_markdown = len(texts) <= _MOST_LINES_OF_PLAIN_REPORT or any(
        re.match(f"{ISSUE_TITLE}|{prose.MARKDOWN}", text) for text in texts
    )
    return (
        any(signs.search(line.text) or is_log_line(line.text) for line in lines)
        or any(is_output_line(line.text) for line in (lines if is_short_or_markdown else lines[:1] + lines[-3:]))
        or (is_short_or_markdown and _is_report(lines))
    )


def _is_report(lines: list[Line]) -> bool:
    sentences = sentences_of([line for line in lines if line.block % 2 == 0])
    if prose.quoted_errors(lines, sentences) or answers.from_pieces(lines) or _lone_answer(lines, []):
        return True
    shown = answers.take_bare_answers(lines)
    is_about_serving = _is_about_serving(facts.facts_in(sentences, "")) or _speaks_of_serving(sentences)
    if not (shown or is_about_serving):
        return False
    return bool((shown and is_about_serving) or find_complaint(sentences, shown, []))


def _speaks_of_serving(sentences: list[Sentence]) -> bool:
    """Whether its first line begins as the engines' issue templates do, or has a word of their trade."""
    return any(_SERVING_TITLE.search(sentence.text) for sentence in title_of(sentences))


def _is_about_serving(said: Launch) -> bool:
    return not said.keys().isdisjoint(("engine", "gpu", "model_family"))


def _lone_answer(lines: list[Line], printed: list[Line]) -> list[Line]:
    """The whole paste, if it is nothing but the text of a bad answer."""
    text = "\n".join(line.text for line in lines)
    is_alone = len(lines) <= _MOST_LINES_OF_PLAIN_REPORT and not any(is_output_line(line.text) for line in printed)
    is_answer = is_alone and lines[-1].block == 0 and shows_a_symptom(text) and not prose.is_code(text)
    return [Line(lines[0].number, text)] if is_answer and not re.search("(?i)vllm|sglang", text) else []


def _is_paste(texts: pl.Series) -> bool:
    first = next((text for text in texts.head(5) if text.strip()), "")
    if responses.is_json_log_line(first):
        return False
    signed = texts.filter(texts.str.contains(_SIGNS))
    if not all(map(is_log_line, signed)) or signed.str.contains(f"{kubectl.SIGNS}|{damage.SIGNS}").any():
        return True
    if not is_log_line(first) or first.startswith("Traceback"):
        return texts.len() < _HEAD_LINES
    return _has_wrapped_lines(texts)


def _has_wrapped_lines(texts: pl.Series) -> bool:
    """Whether the longest lines are followed by text that begins no line."""
    lengths = texts.str.len_chars()
    is_long = lengths >= 0.8 * (lengths.max() or 0)  # type: ignore[operator]
    following = texts.filter(is_long.shift(1, fill_value=False) & ~texts.str.starts_with("  ") & (lengths > 0)).head(40)
    return 3 * sum(not is_output_line(text) for text in following) > following.len()


def _read_paste(head: pl.DataFrame, rest: pl.DataFrame, chunk: Chunk) -> Parsed:
    lines = [Line(number, text.rstrip("\r")) for number, text in head.iter_rows()]
    chunk.keys.extend(keys_named_in(head["text"]))
    is_markdown = any(re.match(prose.MARKDOWN, line.text) for line in lines)
    prose.mark_blocks(lines)
    cluster = kubectl.take_kubectl_output(lines)
    exchanged = responses.take_responses(lines)
    lines = damage.undo_damage(notebooks.rewrite_drawn_tracebacks(lines))
    notebooks.restore_abridged_frames(lines)
    lines = [line for _, block in groupby(lines, lambda line: line.block) for line in _repaired(list(block))]
    commands, listed = launches.take_launches(lines)
    shown = answers.take_bare_answers(lines)
    printed, written = prose.split_prose(lines, is_markdown=is_markdown)
    is_document = _DOCUMENT.search(chunk.path)
    sentences = [] if is_document else sentences_of(written)
    typed = [line for line in lines if not is_output_line(line.text)]
    notes = [*(line.text[:400] for line in typed if line.block % 2), *(line.text[-2000:] for line in exchanged)]
    said = facts.facts_in(sentences, "\n".join(notes))
    printed = prose.without_other_errors(printed, sentences)
    parsed = _read_output(printed, cluster.about_servers(), rest, chunk)
    if quoted := prose.unread_errors(_errors_in(parsed), lines, sentences):
        numbers = {line.number for line in quoted}
        printed = sorted([*(line for line in printed if line.number not in numbers), *quoted], key=lambda x: x.number)
        parsed = _read_output(printed, cluster.about_servers(), rest, chunk)
    shown = shown or _lone_answer(lines, printed)
    is_report = bool(commands or listed or shown or exchanged or _is_about_serving(said) or _holds_output(printed))
    is_report = is_report or _speaks_of_serving(sentences)
    texts = shown + (answers.contents_of(exchanged) if sentences else [])
    is_bare_log = not is_markdown and any(is_engine_line(line.text) for line in printed)
    own_words = without_banners(sentences) if is_bare_log else sentences
    complaint = find_complaint(own_words, texts, printed, "\n".join(head["text"])) if is_report else None
    is_about_answers = bool(complaint or _is_about_serving(said)) and not _holds_output(printed)
    responded = _read_responses(exchanged, chunk)
    if not responded.frames.get("requests"):
        bare = [answers.as_response(answer) for answer in shown if is_about_answers]
        responded.absorb(_read_responses(answers.from_pieces([*exchanged, *typed]) or bare, chunk))
    if complaint:
        like = likeness(head["text"].slice(sentences[0].line - 1).to_list()) if own_words else ""
        parsed = _with_description(parsed, Line(complaint.line, complaint.message + like), responded, chunk)
    elif ((commands and not is_document) or (said and responded.frames.get("requests"))) and not parsed.frames.get(
        "logs"
    ):
        # A server's settings hang on its log, so the paste gets a log of one line.
        described = Line(lines[0].number, f"{OPENING}a server.")
        parsed = _with_description(parsed, described, responded, chunk)
    said = said | {"has_complaint": True} if complaint else said if parsed.frames.get("logs") else {}
    if started := [*cluster.launches, *_launches(commands, listed, said, sentences, lines[0].number)]:
        records = parsed.frames.get("logs")
        parsed.add("lifecycle", launch_rows(started, records[0] if records else None))
    parsed.absorb(responded)
    is_log = _holds_output(printed) or not rest.is_empty()
    parsed.format = ("log" if is_log else "paste") if any(parsed.frames.values()) else None
    return parsed


def _launches(
    commands: list[tuple[int, Launch]], listed: Launch, said: Launch, sentences: list[Sentence], first_line: int
) -> list[tuple[int, str | None, Launch]]:
    """A command outranks a listing, and a listing outranks a sentence."""
    shared = launches.combined(said, listed) if "engine" in listed else said | listed
    # People also show the command that works on the other engine.
    praised = " ".join(part for one in sentences for part in clauses_of(one.text) if went_well(part)).lower()
    commands = [command for command in commands if command[1]["engine"] == said.get("engine")] or [
        command for command in commands if "engine" not in said or command[1]["engine"] not in praised
    ]
    if commands:
        return [
            (number, None, launches.with_uncommon_flags(launches.combined(shared, launch)))
            for number, launch in commands
        ]
    if flags := facts.settings_in(sentences, shared.get("engine")) if said else {}:
        shared["flags"] = flags
    return [(first_line, None, launches.with_uncommon_flags(shared))] if shared else []


def _with_description(parsed: Parsed, description: Line, responded: Parsed, chunk: Chunk) -> Parsed:
    """A description has no time or server of its own. It takes those of the last error, record or response."""
    dated = (frame.filter(clock="utc")["written_at"] for frame in responded.frames.get("requests", []))
    at = next((times[0] for times in dated if len(times)), None)
    if not (logs := parsed.frames.get("logs")):
        return read_lines(_as_frame([], [PodLine(description.number, at, None, description.text)]), chunk)
    # A paste may span several days, and each day is diagnosed alone.
    errors = logs[-1].filter(_IS_ERROR)
    place = (errors if errors.height else logs[-1]).tail(1).select("written_at", "clock", "fold", "origin")
    if at and place["clock"][0] == "undated":
        place = place.with_columns(written_at=pl.lit(at, WALL_TIME), clock=pl.lit("utc", place.schema["clock"]))
    row = {"line": pl.lit(description.number, pl.Int64), "message": pl.lit(description.text)}
    row |= {"kind": pl.lit("description", logs[-1].schema["kind"]), "is_time_borrowed": pl.lit(True)}
    logs[-1] = pl.concat([logs[-1], place.with_columns(**row)], how="diagonal").sort("line", maintain_order=True)
    return parsed


def _errors_in(parsed: Parsed) -> list[str]:
    errors = (frame.filter(_IS_ERROR)["message"].unique(maintain_order=True) for frame in parsed.frames.get("logs", []))
    return [message for messages in errors for message in messages.head(_MOST_ERRORS)]


def _holds_output(printed: list[Line]) -> bool:
    return any(line.level or is_output_line(line.text) for line in printed)


def _read_responses(lines: list[Line], chunk: Chunk) -> Parsed:
    if not lines:
        return Parsed()
    # Other JSON in a paste is no damaged record.
    return replace(read_transcript(replace(chunk, data=_in_place(lines), is_last=True, state={})), rejects=[])


def _repaired(block: list[Line]) -> list[Line]:
    written = [at for at, line in enumerate(block) if line.text.strip()]
    if not written:
        return block
    lines = join_wrapped(block[written[0] : written[-1] + 1])
    # A selection often begins after its first line's prefix and header.
    if len(lines) > 1 and not _header(lines[0]) and is_engine_line(lines[1].text):
        header, text = _header(lines[1]), lines[0].text.strip()
        if not re.search("INFO|DEBUG|WARNING", header) and re.match(_STARTS_ERROR, text):
            lines[0].text = header + text
    return [*block[: written[0]], *lines, *block[written[-1] + 1 :]]


def _header(line: Line) -> str:
    found = re.match(HEAD, line.text[:600])
    return found[0] if found else ""


def _read_output(printed: list[Line], pods: list[PodLine], rest: pl.DataFrame, chunk: Chunk) -> Parsed:
    if not pods and rest.is_empty() and not _holds_output(printed):
        return Parsed(state=chunk.state)
    return read_lines(pl.concat([_as_frame(printed, pods), rest.with_columns(last_line="line")], how="diagonal"), chunk)


def _as_frame(printed: list[Line], dated: list[PodLine]) -> pl.DataFrame:
    rows = [
        *(
            (line.number, max(line.number, line.last_number), line.text, line.level, line.logger, None, None, None)
            for line in printed
        ),
        *((row.line, row.line, row.text, None, None, row.pod, row.at, row.at and "utc") for row in dated),
    ]
    return pl.DataFrame(rows, schema=_SCHEMA, orient="row").sort("line", maintain_order=True)


def _in_place(lines: list[Line]) -> bytes:
    """The lines at their own line numbers."""
    texts = {line.number: line.text for line in lines}
    return "".join(f"{texts.get(number, '')}\n" for number in range(1, max(texts) + 1)).encode()
