"""Finds launch commands, environment variables and `collect_env` output in a paste."""

import re

from llmortem.catalog.engines import DEFAULT_ENGINE, load_engine
from llmortem.catalog.names import is_engines_flag, release_names
from llmortem.readers.logs.commands import (
    IMAGE,
    PROGRAM,
    SETTING_VARIABLE,
    Launch,
    plain_value,
    read_command,
    read_image,
)
from llmortem.readers.logs.sniff import is_output_line
from llmortem.readers.pastes.lines import Line, clear

_PYTHON_CALL = r"\b(?:LLM|(?:Async)?EngineArgs|(?:sgl|sglang)\.Engine)\("
_ENVIRONMENT_REPORT = r"^ *(?:Collecting environment information|PyTorch version *:|vLLM Version *:|CUDA available: )"
SIGNS = (
    rf"{PROGRAM}|{IMAGE}|{_ENVIRONMENT_REPORT}|^ *\w+ = (?:vllm\.)?{_PYTHON_CALL}|^ *(?:export )?{SETTING_VARIABLE}="
)
_OPENS_COMMAND = re.compile(rf"{PROGRAM}|\b(?:docker|podman|nerdctl) run\b")
_COMMAND_KEY = re.compile(r" *(?:- )?(?:command|args|entrypoint|extraArgs|Command|Args):")
_ASSIGNMENT = re.compile(rf"""\b({SETTING_VARIABLE})(?:["']\] *= *|=|: +)["']?([^\s"'\\`]+)""")
_SETS_VARIABLES = re.compile(
    rf"""(?:\S*[$#] |[ +]*)(?:export |ENV |-e |--env |- |os\.environ\[|Environment=)?["']?{SETTING_VARIABLE}"""
    r"""(?:["']\] *=|=|: )"""
)
_NAMED_VARIABLE = re.compile(rf"""name: ["']?({SETTING_VARIABLE})["']?\s+value: ["']?([^\s"']+)""")
_KEYWORD = re.compile(r"""[(,]\s*(\w+) *= *(?:"([^"]*)"|'([^']*)'|([\d.]+|True|False)\s*(?=[,)]))""")
_VERSIONS = {
    "torch_version": r"PyTorch(?: version)? *: *(\d\S*)",
    "cuda_version": r"CUDA used to build PyTorch *: *(\d\S*)",
    "rocm_version": r"ROCM used to build PyTorch *: *(\d\S*)",
    "python_version": r"Python(?: version)? *: *(\d\S*)",
    "driver_version": r"(?:Nvidia driver version|CUDA Driver Version|\| NVIDIA-SMI \S+ +Driver Version) *: *(\d[\d.]*)",
    "gpu": r"(?:GPU models and configuration *: *)?GPU 0[\d,]*: *((?:NVIDIA|Tesla|AMD|Quadro|GRID)[\w -]*\w)",
    **{
        f"{package}_version": rf"(?:\[\w+\] |- )?(?i:{package})(?:[-_]python)?(?:==|: | +)(\d\S*)"
        for package in ("transformers", "triton", "flashinfer", "numpy", "xgrammar", "ray")
    },
}
_ENGINE_VERSIONS = {
    "sglang": r"(?i:sglang)(?: [Vv]ersion)?(?:==| *: *| {2,})v?(\d+\.\d+[\w.+]*\w|\d+\.\d)",
    "tensorrt-llm": r"(?:\[\w+\] )?tensorrt[-_]llm(?:==|: | +)(\d+\.\d+\S*)",
    "vllm": r"(?:\[\w+\] |- )?(?i:vllm)(?: [Vv]ersion)?(?:==| *: *| {2,})v?(\d+\.\d+[\w.+]*\w|\d+\.\d)",
}
_MOUNTED_OVER_CODE = re.compile(
    r"(?:\S:|mountPath: )/(?!/)\S{0,200}?/(?:vllm|sglang)/(?:[\w-]+/){0,9}(\w+\.py)\b(?![\":]?,? ?(?:line )?\d)"
)
_ROUTINE = re.compile(
    r"^speculative_|^model|log|metrics|report|seed|node|master|addr|port|rank|trust|template|config$|allowed|middleware|^tp|uvicorn"
    r"|^(?:device|task|convert|is_embedding|enable_multimodal|disaggregation_\w+)$"
)
_MOST_UNCOMMON, _MOST_MISSPELT = 5, 3
_LONGEST_COMMAND_LINES, _LONGEST_LINE = 200, 8000


def take_launches(lines: list[Line]) -> tuple[list[tuple[int, Launch]], Launch]:
    """Each command with its line, and what the paste lists of images, versions and variables."""
    written = [line for line in lines if line.text.strip() and len(line.text) < _LONGEST_LINE]
    written = [line for line in written if not is_output_line(line.text)]
    whole = "\n".join(line.text for line in written)
    image = read_image(whole).get("image", "")
    shared = _versions(whole) | dict(_NAMED_VARIABLE.findall(whole))
    for line in written:
        if _SETS_VARIABLES.match(line.text):
            shared |= dict(_ASSIGNMENT.findall(line.text))
    if patched := _MOUNTED_OVER_CODE.search(whole):
        shared["patched_file"] = patched[1]
    launches, at = [], 0
    while at < len(written):
        end = _end_of_command(written, at)
        text = " ".join(re.sub(r"^\s*(?:#.*|- +)", "", line.text) for line in written[at:end])
        text = re.sub(r"\b(?:command|args|entrypoint|extraArgs|Command|Args): *(?:[|>]-?)?", "", text)
        launch = _python_call(text) or (read_command(text, image) if text else {})
        if launch.get("flags") and not _is_another_programs(launch):
            launches.append((written[at].number, launch | dict(_ASSIGNMENT.findall(text))))
            clear(written[at:end])
        at = max(end, at + 1)
    return launches, shared if launches else read_image(whole) | shared


def _is_another_programs(launch: Launch) -> bool:
    """A benchmark's image may be named after the engine."""
    foreign = [name for name in launch["flags"] if not is_engines_flag(f"--{name}")]
    return bool(release_names(launch["engine"])) and len(foreign) > max(_MOST_MISSPELT, 0.75 * len(launch["flags"]))


def with_uncommon_flags(launch: Launch) -> Launch:
    """Few people run these, so they are suspects after a failure."""
    engine = load_engine(launch.get("engine", DEFAULT_ENGINE))
    common = {*engine.flags, *(flag.logged_as for spellings in engine.flags.values() for flag in spellings)}
    common |= {feature.setting for feature in engine.features}
    given = (name for name, value in launch.get("flags", {}).items() if value is not False)
    uncommon = [f"--{name.replace('_', '-')}" for name in given if name not in common and not _ROUTINE.search(name)]
    uncommon = list(filter(is_engines_flag, uncommon))
    # It stands among the flags, so that it is ignored with them beside a log that lists its own.
    listed = {"uncommon_flags": ", ".join(uncommon[:_MOST_UNCOMMON])}
    return launch | {"flags": launch["flags"] | listed} if uncommon else launch


def combined(shared: Launch, launch: Launch) -> Launch:
    """SGLang's environment may hold a vLLM too, whose version is not the server's."""
    is_same_engine = shared.get("engine", launch["engine"]) == launch["engine"]
    return {key: value for key, value in shared.items() if is_same_engine or key != "version"} | launch


def _versions(text: str) -> Launch:
    found = {name: re.search(rf"(?m)^ *{pattern}", text) for name, pattern in _VERSIONS.items()}
    launch: Launch = {name: match[1] for name, match in found.items() if match}
    is_sglangs_listing = re.search(r"(?m)^ *(?:sglang|sgl.kernel): ", text)
    for engine, pattern in _ENGINE_VERSIONS.items():
        if (version := re.search(rf"(?m)^ *{pattern}", text)) and (engine == "sglang" or not is_sglangs_listing):
            return launch | {"engine": engine, "version": version[1]}
    return launch


def _end_of_command(lines: list[Line], start: int) -> int:
    """Where the command that starts here ends; `start` itself if none does."""
    first = lines[start]
    is_key = _COMMAND_KEY.match(first.text)
    is_call = re.search(_PYTHON_CALL, first.text)
    if not (is_key or is_call or _OPENS_COMMAND.search(first.text)):
        return start
    end, depth = start + 1, 0
    while end < min(len(lines), start + _LONGEST_COMMAND_LINES) and lines[end].block == first.block:
        before, line = lines[end - 1].text.rstrip(), lines[end]
        depth += sum(map(before.count, "({")) - sum(map(before.count, ")}"))
        is_listed = line.indent > first.indent or (line.indent == first.indent and line.text.lstrip().startswith("- "))
        is_continued = before.endswith("\\") or depth > 0 or re.match(r"""\s*(?:- )?["']?--?[a-z]""", line.text)
        if not (is_continued or (is_key and (is_listed or _COMMAND_KEY.match(line.text)))):
            break
        end += 1
    return end


def _python_call(text: str) -> Launch:
    call = re.search(rf"""{_PYTHON_CALL}\s*(?:["']([^"']+)["'])?""", text)
    if call is None:
        return {}
    flags = {"model": call[1]} if call[1] else {}
    for name, double, single, other in _KEYWORD.findall(text[call.start() :]):
        flags[name] = plain_value(other) if other else double or single
    return {"engine": "sglang" if ".Engine(" in call[0] else "vllm", "flags": flags}
