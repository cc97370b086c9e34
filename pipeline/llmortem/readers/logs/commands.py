"""The engine, flags and environment of a launch command, however it is written down.

Pasted commands are cut short, half quoted, or spread over a YAML list, so a shell's or YAML's own parser would refuse
many of them. The text is split at each flag instead.
"""

import json
import re
from typing import Any

import polars as pl

from llmortem.readers.base import WALL_TIME, valid_text
from llmortem.text.redact import without_secret_values

Launch = dict[str, Any]
"""`engine`, `version`, `flags`, and any other facts about how a server was started."""

_GAP = r"""["',\s\\]+"""
_PROGRAMS = {
    "vllm": rf"\bvllm{_GAP}serve\b|\bvllm[./]entrypoints[./][\w./]*api_server(?:\.py)?|-m{_GAP}dynamo\.vllm\b",
    "sglang": rf"\bsglang\.launch_server\b|\bsglang{_GAP}serve\b|-m{_GAP}dynamo\.sglang\b",
    "tensorrt-llm": rf"\btrtllm-serve\b(?:{_GAP}serve\b)?|-m{_GAP}dynamo\.trtllm\b",
}
_IMAGES = {
    "vllm": r"(?:vllm-openai[\w-]*|(?:rocm|nvidia|intel|ascend)/vllm[\w-]*)",
    "sglang": r"(?:lmsysorg|nvidia)/sglang[\w-]*",
    "tensorrt-llm": r"tensorrt-llm/release",
}
PROGRAM = "|".join(_PROGRAMS.values())
IMAGE = "|".join(_IMAGES.values())
_FLAG = re.compile(r"""(?<![^\s"',\[])(--[a-z][\w.-]*|-(?:tp|pp|dp|ep|dcp|q|sc|cc|ac|O)\b)""")
_END_OF_COMMAND = re.compile(r"\s(?:\d?>|&|\||#)|;(?:\s|$)|`")
_PADDING = " \t\n\\\"',[]="
_SHORT_FLAGS = {
    "tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "dp": "data_parallel_size", "q": "quantization",
    "ep": "enable_expert_parallel", "dcp": "decode_context_parallel_size", "sc": "speculative_config",
    "cc": "compilation_config", "ac": "attention_config", "O": "optimization_level",
}  # fmt: skip
_SGLANG_SHORT_FLAGS = {
    "tp": "tp_size", "tensor_parallel_size": "tp_size", "dp": "dp_size", "data_parallel_size": "dp_size",
    "ep": "ep_size", "pp": "pp_size", "speculative_algo": "speculative_algorithm",
}  # fmt: skip
_LIST_FLAGS = ("served_model_name", "lora_modules")
# Other variables say nothing about the engine, and may hold anything.
SETTING_VARIABLE = (
    r"(?:(?:VLLM|SGLANG|SGL|TRTLLM|TLLM|NCCL|GLOO|UCX|CUDA|HIP|HSA|ROCR|ASCEND|HCCL|PYTORCH|TORCH|TORCHINDUCTOR|TRITON"
    r"|FLASHINFER|LMCACHE|OMP)_[A-Z0-9_]+|HF_(?:HOME|HUB_OFFLINE|HUB_CACHE|HUB_DISABLE_XET)|TRANSFORMERS_OFFLINE)"
)
_CONTAINER_FLAGS = {"shm_size": "shm_size", "ipc": "ipc", "memory": "memory_limit"}
_LONGEST_VALUE = 500


def read_command(text: str, image: str = "") -> Launch:
    """What a command says. Without a program's name in it, it is taken for the arguments of `image`."""
    launch = read_image(image or text)
    programs = ((re.search(pattern, text), engine) for engine, pattern in _PROGRAMS.items())
    program, engine = next(((found, engine) for found, engine in programs if found), (None, None))
    opening = program or re.search(rf"(?:{IMAGE})\S*", text)
    if engine and engine != launch.get("engine"):
        launch = {"engine": engine}
    if not launch:
        return {}
    if opening and re.search(r"\b(?:docker|podman|nerdctl) run\b", text[: opening.start()]):
        options = re.findall(r"--(shm-size|ipc|memory)[= ](\w+)", text[: opening.start()])
        launch |= {_CONTAINER_FLAGS[name.replace("-", "_")]: value for name, value in options}
    short_flags = _SGLANG_SHORT_FLAGS if launch["engine"] == "sglang" else _SHORT_FLAGS
    return launch | {"flags": _read_flags(text[opening.end() if opening else 0 :], short_flags)}


def read_image(text: str) -> Launch:
    for engine, pattern in _IMAGES.items():
        if image := re.search(rf"{pattern}(?::([\w.-]+))?", text):
            # NVIDIA's and AMD's tags are dates, or the versions of their own software.
            version = re.match(r"v(\d+\.\d+\.\d+(?:rc\d+|\.post\d+)?)|(\d\.\d+\.\d+(?:rc\d+)?)$", image[1] or "")
            return {"engine": engine, "image": image[0]} | ({"version": version[1] or version[2]} if version else {})
    return {}


def _read_flags(text: str, short_flags: dict[str, str]) -> dict[str, Any]:
    positional, *pieces = _FLAG.split(_END_OF_COMMAND.split(text, maxsplit=1)[0])
    flags: dict[str, Any] = {}
    words = positional.strip(_PADDING).split()
    if len(words) == 1 and not words[0].startswith("$") and (pieces or "/" in words[0]):
        flags["model"] = words[0]
    for flag, written in zip(pieces[::2], pieces[1::2], strict=True):
        name, _, inner = flag.lstrip("-").replace("-", "_").partition(".")
        name = short_flags.get(name, name)
        value = _read_value(written, is_list=name in _LIST_FLAGS)
        if inner:
            known = flags.get(name)
            flags[name] = (known if isinstance(known, dict) else {}) | {inner: value}
        elif name.startswith("no_") and value is True:
            flags[name.removeprefix("no_")] = False
        # A shell variable's value is not known.
        elif not (isinstance(value, str) and value.startswith("$")):
            flags[name] = value
    return flags


def _read_value(written: str, *, is_list: bool) -> Any:
    start, end = written.find("{"), written.rfind("}") + 1
    if 0 <= start < end and not written[:start].strip(_PADDING):
        text = written[start:end].replace('\\"', '"')
    elif not (words := [word for piece in written.split() if (word := piece.strip(_PADDING))]):
        return True
    elif is_list:
        return words
    else:
        text = words[0]
    if size := re.fullmatch(r"(\d{1,9})([kKmM])", text):
        return int(size[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[size[2]]
    return plain_value(text)


def plain_value(text: str) -> Any:
    """A number, a truth value or JSON as such, and anything else as text."""
    try:
        value = json.loads(text.lower() if text in ("True", "False") else text)
        return json.loads(json.dumps(value, allow_nan=False))
    except (ValueError, RecursionError):
        return text[:_LONGEST_VALUE]


def launch_rows(launches: list[tuple[int, str | None, Launch]], records: pl.DataFrame | None) -> pl.DataFrame:
    """Lifecycle rows from lines, origins and launches. Each takes the time of the log record nearest to it."""
    rows = pl.DataFrame(
        [
            (line, origin and valid_text(origin), json.dumps(without_secret_values(launch)))
            for line, origin, launch in launches
        ],
        schema={"line": pl.Int64, "named": pl.String, "message": pl.String},
        orient="row",
    ).sort("line", maintain_order=True)
    if records is None:
        rows = rows.with_columns(written_at=pl.lit(0).cast(WALL_TIME), clock=pl.lit("undated"), origin="named")
    else:
        times = records.select("line", "written_at", "clock", "fold", "origin").sort("line")
        following = rows.join_asof(times, on="line", strategy="forward")
        last = times.row(-1, named=True)
        is_last = pl.col("clock").is_null()
        rows = following.with_columns(
            pl.when(is_last).then(pl.lit(last[name], times.schema[name])).otherwise(name).alias(name)
            for name in ("written_at", "clock", "fold", "origin")
        )
    return rows.with_columns(kind=pl.lit("launch"), origin=pl.coalesce("named", "origin")).drop("named")
