"""The shapes of tracebacks, and of the failures that programs print without a log level."""

import re

TRACEBACK = r"(?:Exception Group )?Traceback \(most recent call last\):\s*$"
CHAINED = r"(?:During handling of the above|The above exception was)"
FRAME = r'File "[^"\n]+", line \d+'
EXCEPTION_LINE = (
    r"(?:(?:[\w.]+\.)?\w*(?:Error|Exception|Interrupt|Exit)\b(?:\(|:|$)"
    r"|[a-z_][\w.]*\.(?:[A-Z][a-z]\w+|[a-z]*error|timeout): |Stop(?:Async)?Iteration\b)"
)
NOT_INSTALLED = (
    r"\S*python[\d.]*: (?:No module named|Error while finding module)|[^'\x22]{0,200}\bvllm: (?:command )?not found"
)
GLOG_ERROR = r"\[[EF]\d* |[EF]\d{4} \d\d:\d\d"
PROCESS_DIED = (
    r"Fatal Python error|terminate called |\*\*\* SIG|!+ Segfault|Killed\s*$|Memory access fault by GPU"
    r"|(?:\[\d+\]\+? +(?:\d+ +)?|zsh: |[^'\x22\n]*: line \d+: +\d+ )?"
    r"(?i:Segmentation fault|Bus error|Illegal (?:hardware )?instruction|Floating point exception"
    r"|Aborted +\(core dumped\))"
    r"|(?:\[\d+\]\+? +(?:\d+ +)?|zsh: |[^'\x22\n]*: line \d+: +\d+ )(?:[Kk]illed|Aborted)"
)
# What follows a quote may be a prompt or an answer, so it never counts.
_UNQUOTED = r"[^'\x22\n]*"
_WITHOUT_LEVEL = {
    "argparse": r"(?:vllm|sglang|\w+\.py)[\w ]*: error: ",
    "pydantic": r"(?:Value error|Assertion failed), ",
    "shell": r"[\w./-]+: (?:line \d+: |\d+: )?[^\n]*: "
    r"(?:command not found|Permission denied|No such file or directory|No space left on device|Read-only file system"
    r"|Too many open files|Cannot allocate memory|Resource temporarily unavailable|Disk quota exceeded)"
    rf"|zsh: command not found|{_UNQUOTED}(?:error while loading shared libraries|(?i:exec format error))",
    "compilers and other tools": r"(?:\S+: )*(?i:(?:fatal |symbol lookup |internal compiler )?error|fatal):"
    r"|\S+ (?:fatal|error) +: |ptxas .*; (?:fatal|error)"
    r"|\S*\bld: cannot |ninja: build stopped|\[(?:ERROR|Error|FATAL)\]|(?:LLVM )?ERROR\b",
    "container runtimes": r"(?:docker: )?Error response from daemon|nvidia-container-cli: |OCI runtime \w+ failed",
    "drivers": r"(?:CUDA|HIP|NCCL|CUBLAS|rocBLAS|cuDNN|ACL|NPU)(?: [a-z]+)? (?:[Ee]rror|out of memory)|Cuda failure "
    r"|(?:Failed: )?Cuda error|Failed to initialize NVML|NVIDIA-SMI has failed|Unable to determine the device handle"
    rf"|HW Exception by GPU|{_UNQUOTED}HSA_STATUS_ERROR|E[A-Z]\d{{4}}[:\[]",
    "collectives": rf"{_UNQUOTED}(?:NCCL WARN |UCX +ERROR )"
    r"|(?:\[[^\]\n]{1,80}\]:? ?)*(?:\w+ )?[Ww]atchdog (?:timeout|caught)",
    "native code": r"\s*what\(\): |thread '[^']*'(?: \(\d+\))? panicked|(?:free|malloc|munmap_chunk)\(\): |double free "
    rf"|OpenBLAS blas_thread_init|libgomp: Thread creation failed|{_UNQUOTED}Assertion `.*[`'] failed",
    "sglang": r"Health check failed|Signal SIGTERM received while health check failed"
    r"|Rank \d+ scheduler is dead|Exit code: -\d",
}
BARE_ERROR_LINE = "|".join([EXCEPTION_LINE, GLOG_ERROR, PROCESS_DIED, NOT_INSTALLED, *_WITHOUT_LEVEL.values()])
BARE_ERROR = (
    rf"^(?:\[rank\d+\]: ?)?(?:{BARE_ERROR_LINE})"
    rf"|(?m:^)(?:{_UNQUOTED}Traceback \(most recent call last\):|[ |]*{FRAME}, in )"
    # The last source lines of a traceback, and its exception.
    rf"|^(?: {{2}}[^\n]*\n)+{EXCEPTION_LINE}"
)

_FRAME_RUN = re.compile(rf"(?m)(?:^ *{FRAME}[^\n]*\n(?: {{4}}[^\n]*\n)*)+")
_FRAME_START = re.compile(rf"(?m)^(?= *{FRAME})")
_INNERMOST_FRAMES, _LINE_CHARS = 12, 2000


def shorten_traceback(message: str) -> str:
    """Drop outer frames and the middle of long lines, so that every exception of a chain survives a cut."""

    def innermost(run: re.Match[str]) -> str:
        return "".join(_FRAME_START.split(run[0])[-_INNERMOST_FRAMES:])

    half = _LINE_CHARS // 2
    lines = (line if len(line) <= _LINE_CHARS else f"{line[:half]} … {line[-half:]}" for line in message.split("\n"))
    return _FRAME_RUN.sub(innermost, "\n".join(lines))
