"""Whatever a person pastes is read like the log that it came from."""

import json
import textwrap

import pytest

from llmortem.align.launch import merge_settings
from llmortem.errors import SkippedError
from llmortem.readers.base import Chunk
from llmortem.readers.formats import FORMATS, recognise
from llmortem.settings import Settings
from tests.ingest.staging import staged
from tests.lakes import analyse
from tests.readers.samples import API, CORE, CRASH, DEATH, REQUEST, chat, lines, stats

SITE = "/usr/local/lib/python3.12/dist-packages"
OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 318.00 MiB. GPU 0 has a total capacity of 22.06 GiB "
    "of which 96.44 MiB is free. Including non-PyTorch memory, this process has 21.95 GiB memory in use."
)
TRACEBACK = [
    "Traceback (most recent call last):",
    f'  File "{SITE}/vllm/v1/worker/gpu_worker.py", line 213, in load_model',
    "    self.model_runner.load_model()",
    f'  File "{SITE}/vllm/model_executor/layers/linear.py", line 190, in create_weights',
    "    weight = torch.empty(shape)",
    OOM,
]
WHOLE = "\n".join(TRACEBACK)
ERROR = f"{CORE}ERROR 03-14 09:26:55 [core.py:844] "
LOGGED = [ERROR + text for text in TRACEBACK]


def read(text):
    """The reader's frames, without a lake around it."""
    data = text.encode()
    return FORMATS[recognise(data)].read(Chunk(data, 0, True, {}, "paste.txt", Settings())).frames


def records(text, *kinds):
    rows = (row for frame in read(text)["logs"] for row in frame.select("kind", "message").rows())
    return [message for kind, message in rows if kind in (kinds or ("error", "engine_death"))]


def settings_of(text):
    rows = [row for frame in read(text)["lifecycle"] for row in frame.select("kind", "message").rows()]
    return merge_settings([row for row in rows if row[0] not in ("error", "engine_death")])


def cut(texts, width):
    return lines(*(text[at : at + width] for text in texts for at in range(0, len(text), width)))


def filled(texts, width):
    wrap = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return lines(*map(wrap.fill, texts))


PASTES = {
    "bare": WHOLE,
    "without indentation": lines(*(text.strip() for text in TRACEBACK)),
    "quoted": lines(*(f"> {text}" for text in LOGGED)),
    "indented as code": lines("It fails with:", "", *(f"    {text}" for text in LOGGED), "", "Can anyone help?"),
    "fenced": lines("### Describe the bug", "I suspect a ValueError: no such thing.", "```text", *TRACEBACK, "```"),
    "fence on the same line": f"```{WHOLE}```",
    "in a chat": lines("Hi, my server stops:", *TRACEBACK, "Any idea?"),
    "first header cut off": lines(TRACEBACK[0], *LOGGED[1:]),
    "after a line of json": lines('{"job": 7, "node": "gpu1"}', *LOGGED),
    "after pip": lines(*["Requirement already satisfied: numpy in /usr/lib/python3.12"] * 500, *LOGGED),
    "each line logged": lines(*(f"2026-03-14 09:26:55,{n:03} ERROR app.err: {t}" for n, t in enumerate(TRACEBACK))),
    "docker desktop": lines(*(f"2026-03-14 09:26:55 {text}" for text in TRACEBACK)),
    **{f"terminal of {width}": cut(LOGGED, width) for width in (80, 100, 133)},
    "line ends lost": " ".join(LOGGED),
    "line ends lost, bare": " ".join(text.strip() for text in TRACEBACK),
    "as a json string": json.dumps(WHOLE),
    "double spaced": "\n\n".join(TRACEBACK),
    "curly quotes": WHOLE.replace('File "', "File “").replace('", line', "”, line"),
    "html entities": WHOLE.replace('"', "&quot;"),
    "in a viewer's box": lines(*(f"│ {text:330} │" for text in LOGGED)),
    "a level from the stream": lines(*(f"2026-03-14T09:26:55.120Z [ERROR] {text}" for text in TRACEBACK)),
    "rows of a csv export": lines(*('1773480413000,"{}"'.format(text.replace('"', '""')) for text in LOGGED)),
    "terminal, bare": cut(TRACEBACK, 80),
    **{f"mail of {width}": filled(LOGGED, width) for width in (100, 150)},
    "mail, bare": filled(TRACEBACK, 72),
}


@pytest.mark.parametrize("case", PASTES)
def test_a_pasted_traceback_is_one_whole_record(case):
    assert records(PASTES[case]) == [WHOLE]


@pytest.mark.parametrize("start", [1, 2, 4, 5])
def test_a_tracebacks_tail_is_one_error(start):
    assert records(lines(*TRACEBACK[start:])) == ["\n".join(TRACEBACK[start:])]


@pytest.mark.parametrize(
    "line",
    [
        OOM,
        "bash: line 1: nvcc: command not found",
        "/tmp/x/cuda_utils.c:5:10: fatal error: Python.h: No such file or directory",
        "nvcc fatal   : Unsupported gpu architecture 'compute_120'",
        "gpu1:97:97 [0] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-a to 9637892 bytes",
        "F0314 09:26:53.120000 97 client.cc:80] Check failed: device != nullptr",
        "Memory access fault by GPU node-4 (Agent handle: 0x1a) on address 0x7f. Reason: Unknown.",
        "Failed to initialize NVML: Driver/library version mismatch",
        'docker: Error response from daemon: could not select device driver "" with capabilities: [[gpu]].',
        "python3: error while loading shared libraries: libcudart.so.12: cannot open shared object file",
        "Illegal instruction (core dumped)",
        "socket.gaierror: [Errno -2] Name or service not known",
        "The model's max seq len (131072) is larger than the maximum number of tokens that can be stored in KV cache",
    ],
)
def test_one_line_is_an_error(line):
    assert records(line) == [line]


@pytest.mark.parametrize(
    ("paste", "error"),
    [
        ("My server dies with `ValueError: No available memory` at once.", "ValueError: No available memory"),
        (lines(OOM[:177], OOM[177:]), OOM),
        (lines(*OOM.replace("this process", "this\nprocess").split("\n")), OOM),
    ],
)
def test_an_error_is_recovered_from_a_sentence_or_a_single_break(paste, error):
    assert records(paste) == [error]


@pytest.mark.parametrize(
    "text", ["I think that it failed at noon.", "# Notes\n\nThe run is in the folder beside this.", "numpy\npolars\n"]
)
def test_notes_are_no_log(text):
    with pytest.raises(SkippedError):
        recognise(text.encode())


def test_prefixes_that_two_workers_put_on_one_line_are_given_back():
    first, second, header = "(Worker_TP0 pid=1) ", "(Worker_TP1 pid=2) ", ERROR.removeprefix(CORE)
    log = [prefix + header + text for text in TRACEBACK for prefix in (first, second)]
    log[6:8] = first + second + header + TRACEBACK[3], header + TRACEBACK[3]
    assert records(lines(*log)) == [WHOLE, WHOLE]


def test_a_chain_stays_whole_across_an_exceptions_later_lines():
    first = [*TRACEBACK[:3], "huggingface_hub.errors.GatedRepoError: 401.", "", "Cannot access gated repo.", ""]
    chain = [*first, "The above exception was the direct cause of the following exception:", "", *TRACEBACK, "Sorry."]
    assert records(lines(stats(), *chain, "Segmentation fault")) == ["\n".join(chain), "Segmentation fault"]


def test_a_long_chain_keeps_each_exception_and_its_innermost_frames():
    link = ["", "During handling of the above exception, another exception occurred:", ""]
    parts = [[TRACEBACK[0], *TRACEBACK[1:3] * 300, *TRACEBACK[3:5], f"KeyError: {n}", *link] for n in range(3)]
    (message,) = records(lines(*(text for part in parts for text in part), *TRACEBACK))
    assert len(message) < 10_000
    assert all("\n".join([*TRACEBACK[3:5], f"KeyError: {n}"]) in message for n in range(3))


def test_a_notebooks_traceback_is_rewritten():
    paste = lines(
        "-" * 75, "OutOfMemoryError                          Traceback (most recent call last)", "Cell In[2], line 1",
        "----> 1 llm = LLM(name)", "", f"File {SITE}/vllm/v1/worker/gpu_worker.py:213, in Worker.load_model(self)",
        "    212 with context:", "--> 213     self.model_runner.load_model()", "", OOM,
    )  # fmt: skip
    assert records(paste) == ["\n".join([*TRACEBACK[:3], OOM])]


@pytest.mark.parametrize(
    "header",
    [
        "2026-03-14 09:26:53,120 INFO vllm.v1.metrics.loggers: ",
        "2026-03-14 09:26:53,120 - vllm.v1.metrics.loggers - INFO - ",
        "2026-03-14 09:26:53,120 - INFO - vllm.v1.metrics.loggers - ",
        "2026-03-14 09:26:53.120 | INFO     | vllm.v1.metrics.loggers:log:236 - ",
        "[2026-03-14 09:26:53,120] [INFO] [loggers.py:236] ",
        "[2026-03-14 09:26:53] INFO loggers.py:236: ",
        "2026-03-14T09:26:53.120Z  INFO loggers.log: ",
        "INFO 2026-03-14 09:26:53,120 loggers.py:236] ",
        "03-14 09:26:53 [97] INFO vllm: ",
        "2026-03-14 09:26:53 <blue> thread main >> ",
    ],
)
def test_a_header_of_the_users_own(header):
    (frame,) = read(header + stats().split("] ", 1)[1])["logs"]
    kind, waiting, at = frame.select("kind", "waiting", "written_at").row(0)
    assert (kind, waiting, f"{at:%m-%d %T}") == ("stats", 147, "03-14 09:26:53")


def test_a_log_behind_more_pip_output_than_is_sniffed(tmp_path):
    preamble = ["Collecting a-package-with-a-long-name-from-the-index==1.0"] * 5000
    assert staged(tmp_path, lines(*preamble, *CRASH)).rows("logs", "message")[-1] == "\n".join(DEATH)


SPECULATION = '{"method": "mtp", "num_speculative_tokens": 2}'
COMMANDS = {
    "shell": f"$ VLLM_ROCM_USE_AITER=1 vllm serve org/m -tp 2 \\\n  --speculative-config '{SPECULATION}' "
    "--no-enable-prefix-caching --api-key sesame 2>&1 | tee log",
    "module": "export VLLM_ROCM_USE_AITER=1\npython3 -m vllm.entrypoints.openai.api_server --model=org/m\n"
    "--tensor-parallel-size=2 --speculative-config.method mtp --speculative-config.num_speculative_tokens 2\n"
    "--no-enable-prefix-caching",
    "docker": "docker run --gpus all -e VLLM_ROCM_USE_AITER=1 -e HF_TOKEN=sesame \\\n vllm/vllm-openai:v0.15.1 \\\n"
    f" --model org/m --tensor-parallel-size 2 --no-enable-prefix-caching --speculative-config '{SPECULATION}'",
    "compose": "services:\n  llm:\n    image: vllm/vllm-openai:v0.15.1\n    environment:\n"
    "      - VLLM_ROCM_USE_AITER=1\n    command: >\n      --model org/m --tensor-parallel-size 2\n"
    f"      --speculative-config '{SPECULATION}'\n      --no-enable-prefix-caching\n    ipc: host",
    "part of a manifest": '  command: ["vllm", "serve", "org/m"]\n  args:\n  - --tensor-parallel-size\n  - "2"\n'
    f"  - --speculative-config\n  - '{SPECULATION}'\n  - --no-enable-prefix-caching\n  env:\n"
    '  - name: VLLM_ROCM_USE_AITER\n    value: "1"',
}


@pytest.mark.parametrize("case", COMMANDS)
def test_a_command_gives_the_engine_and_its_flags(case):
    paste = lines("```", COMMANDS[case], "```", "```", OOM, "```")
    expected = {
        "engine": "vllm", "model": "org/m", "tensor_parallel_size": 2, "enable_prefix_caching": False, "aiter": True,
        "speculative_config": json.loads(SPECULATION), "platform": "rocm",
    }  # fmt: skip
    assert {key: settings_of(paste).get(key) for key in expected} == expected
    assert "sesame" not in str([frame.rows() for frames in read(paste).values() for frame in frames])


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python -m sglang.launch_server --model-path org/m --tp 4", {"engine": "sglang", "tp_size": 4}),
        ("trtllm-serve org/m --max_batch_size 16", {"engine": "tensorrt-llm", "max_batch_size": 16}),
        ('llm = LLM(\n    model="org/m",\n    max_model_len=4096,\n)', {"engine": "vllm", "max_model_len": 4096}),
    ],
)
def test_other_ways_to_launch(command, expected):
    assert settings_of(lines(command, OOM)) == {"model": "org/m", **expected}


def test_advice_in_an_error_or_a_sentence_sets_nothing():
    paste = lines("I tried VLLM_USE_V1=0 and vllm serve crashes.", "", OOM, "Set CUDA_LAUNCH_BLOCKING=1 to debug.")
    assert settings_of(paste) == {"engine": "vllm", "has_complaint": True}


def test_a_bug_report_gives_its_run_its_error_and_its_responses(tmp_path):
    report = lines(
        "### Your current environment", "<details>", "", "```text", "PyTorch version              : 2.9.0+cu128",
        "Nvidia driver version        : 550.54.15", "[pip3] transformers==5.0.0",
        "vLLM Version                 : 0.15.1", "```", "</details>", "", "### Describe the bug", "```bash",
        "vllm serve org/m --max-num-seqs 4", "```", "I sent this:", "```",
        f"curl localhost:8000/v1/chat/completions -d '{json.dumps(REQUEST)}'", json.dumps(chat("!" * 99), indent=2),
        "```", "After a restart:", "```", *TRACEBACK, "```", "- [x] I searched for a CUDA error: there was none.",
    )  # fmt: skip
    (tmp_path / "report.md").write_text(report)
    ask = analyse(tmp_path / "lake", tmp_path / "report.md")
    assert ask(
        "select engine, version, max_num_seqs, args ->> 'transformers_version', args ->> 'driver_version', end_reason "
        "from server_runs"
    ) == [("vllm", "0.15.1", 4, "5.0.0", "550.54.15", "startup_failure")]
    assert ask("select message, line from log_events") == [(WHOLE, report.split("\n").index(TRACEBACK[0]) + 1)]
    assert ask("select max_tokens, cause from requests") == [(64, "numerical_corruption")]


def test_frames_tell_that_a_trimmed_log_was_serving(tmp_path):
    info = f"{API}INFO 03-14 09:20:00 [x.py:1] "
    said = [
        "Automatically detected platform rocm.", "vLLM API server version 0.15.1",
        "Asynchronous scheduling is enabled.", "Using TRITON_ATTN attention backend out of potential backends: []",
        "Creating v1 connector with name: NixlConnector and engine_id: 7d02",
    ]  # fmt: skip
    (tmp_path / "server.log").write_text(lines(*(info + text for text in said), *CRASH))
    ((end, args),) = analyse(tmp_path / "lake", tmp_path / "server.log")("select end_reason, args from server_runs")
    features = {"platform": "rocm", "async_scheduling": True, "attention_backend": "TRITON_ATTN"}
    assert (end, json.loads(args)) == ("crash", features | {"kv_connector": "NixlConnector"})


def test_a_command_does_not_make_a_lone_follow_on_error_a_kill(tmp_path):
    aftermath = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
    (tmp_path / "paste.txt").write_text(lines("$ vllm serve org/m", aftermath))
    ask = analyse(tmp_path / "lake", tmp_path / "paste.txt")
    assert ask("select model, is_launch_logged from server_runs") == [("org/m", False)]
    assert ask("select cause from incidents") == [("unknown",)]


def test_the_command_that_works_on_the_other_engine_is_not_the_server_s(tmp_path):
    said = ("[Bug]: vLLM crashes under load", "", "vLLM dies within minutes, but sglang works well with this:")
    command = "python3 -m sglang.launch_server --model-path org/m"
    (tmp_path / "report.txt").write_text(lines(*said, "```", command, "```"))
    assert analyse(tmp_path / "lake", tmp_path / "report.txt")("select engine from server_runs") == [("vllm",)]


def test_a_compose_file_is_no_error(tmp_path):
    compose = ("services:", "  vllm:", "    image: vllm/vllm-openai:latest", "    restart: on-failure # a CUDA error")
    paste = lines("[Bug]: The container fails to start", "", "It exits with an error at once:", "```", *compose, "```")
    (tmp_path / "report.txt").write_text(paste)
    ((advice,),) = analyse(tmp_path / "lake", tmp_path / "report.txt")("select next_step from incidents")
    assert "holds no error" in advice


def test_fenced_lines_without_a_level_stay_apart_although_one_sounds_like_an_error():
    batch = (
        "Decode batch. #running-req: 2, #token: 900, token usage: 1.00, gen throughput (token/s): 9.0, #queue-req: 0"
    )
    retracted = "Decode out of memory happened. #retracted_reqs: 1, #new_token_ratio: 0.1 -> 0.9"
    logged = (f"[2026-03-14 09:20:0{n} TP0] {text}" for n, text in enumerate((batch, batch, retracted)))
    assert records(lines("It gets slow:", "```", *logged, "```"), "stats", "preemption") == [batch, batch, retracted]


@pytest.mark.parametrize("heading", ["EngineCore encountered a fatal error.", "WorkerProc hit an exception."])
def test_a_traceback_that_is_cut_off_is_no_kill(tmp_path, heading):
    (tmp_path / "paste.txt").write_text(lines(ERROR + heading, *LOGGED[:3]))
    ((cause, advice),) = analyse(tmp_path / "lake", tmp_path / "paste.txt")("select cause, next_step from incidents")
    assert cause == "unknown"
    assert "down to its last line" in advice


@pytest.mark.parametrize(
    ("opening", "causes"),
    [
        ("[Bug]: Something is odd", [("unknown",)]),
        ("[Performance]: Two requests at once take ages", [("unexplained_slowdown",)]),
        (f"{SITE}/torchvision/io/image.py:14: UserWarning: Failed to load image Python extension", []),
    ],
)
def test_a_complaint_above_a_quiet_log_gets_no_all_clear_and_a_warning_is_no_complaint(tmp_path, opening, causes):
    (tmp_path / "paste.txt").write_text(lines(opening, "", stats(waiting=0)))
    assert analyse(tmp_path / "lake", tmp_path / "paste.txt")("select cause from incidents") == causes
