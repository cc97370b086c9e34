"""What ordinary lines and stack frames reveal about a run whose start-up records are missing or incomplete.

These become lifecycle rows beside the log's own records: `context` names the engine and says whether it was
starting or serving, and `feature` quotes the words that show a feature to be on.
"""

import polars as pl

from llmortem.readers.logs.fields import MESSAGE

ENGINE_FRAMES = {
    "sglang": r'File "(?:[^"\n]*/)?sglang/(?:srt/|launch_server|cli/)',
    "tensorrt-llm": r'File "(?:[^"\n]*/)?tensorrt_llm/',
    "vllm": r'File "(?:[^"\n]*/)?(?:bin/vllm"|vllm(?:_ascend|_omni|_gaudi)?/(?:[\w.]+"|(?:v1|engine|entrypoints|worker'
    r"|model_executor|executor|config|platforms|distributed|compilation|transformers_utils|attention|lora|utils|core"
    r"|multimodal|tokenizers|renderers|tool_parsers|reasoning|ops)/))",
}
_ENGINE_WORDS = {
    "sglang": r"^(?:Scheduler hit an exception|Received sigquit from a child|Health check failed\. Server"
    r"|(?:sglang \w+|launch_server\.py): error: )",
    "vllm": r"^(?:EngineCore |WorkerProc |AsyncLLM |Dumping input data |(?:vllm[\w ]*|api_server\.py): error: )"
    r"|Engine core initialization failed|EngineDeadError|KeyboardInterrupt: terminated",
}
_VLLM_PROCESS = r"^(?:APIServer|ApiServer_|EngineCore|VllmWorker|Worker_[A-Z]{2})"
_FUNCTION = r'", line \d+, in (?:{})(?:\n|$)'
# The engine's main loop runs only once it is up, whatever it then calls.
_IN_MAIN_LOOP = r"^EngineCore encountered a fatal error|^Dumping scheduler output|" + _FUNCTION.format(
    r"run_busy_loop|_process_engine_step|run_engine_loop|engine_step|event_loop_\w+|_executor_loop\w*|output_handler"
    r"|run_asgi|create_(?:chat_)?completion|\w+_(?:stream|full)_generator|_run_engine"
)
_IN_STARTUP = (
    r"^(?:EngineCore|WorkerProc) failed to start|(?:Engine core|WorkerProc) initialization failed"
    r"|^KeyboardInterrupt: terminated|\nKeyboardInterrupt: terminated"
    r"|Engine process failed to start|^(?:vllm|sglang|\w+\.py)[\w ]*: error: |"
) + _FUNCTION.format(
    r"from_(?:vllm_config|engine_args|cli_args)|create_(?:engine|model)_config|make_async_mp_client|parse_args"
    r"|wait_for_engine_startup|init_device|init_worker|_init_executor|load_model|_initialize_kv_caches|profile_run"
    r"|determine_(?:available_memory|num_available_blocks)|compile_or_warm_up_model|capture_model|init_app_state"
    r"|\w+_weights_iterator|download_weights_from_hf|process_weights_after_loading|prepare_server_args"
    r"|_launch_subprocesses|init_(?:torch_distributed|memory_pool|cuda_graphs|device_graphs)|create_py_executor"
)
_IN_IMPORT = r", in <module>\n(?: {4}[^\n]*\n)*(?:ImportError|ModuleNotFoundError|OSError|AttributeError)"
_STARTUP_LINE = (
    r"Loading \w+ checkpoint shards|Starting to load model |Loading weights took |Model loading took "
    r"|Capturing (?i:cuda ?graph)|Load weight (?:begin|end)|Init torch distributed |Capture cuda graph begin"
    r"|Waiting for \d+ [\w, ]*core engine proc|Waiting for creating a placement group"
)
_FEATURE = (
    r"Asynchronous scheduling is \w+|Automatically detected platform \w+|Creating v1 connector with name: \w+"
    r"|Chunked prefill is enabled with max_num_batched_tokens=\d+|Using [\w. '-]+ backend|\[(?i:aiter)\]"
    r"|vLLM is using nccl==[\d.]+|Dumping input data for V1 LLM engine \(v[^\n]+"
)
_COLUMNS = ("line", "written_at", "clock", "fold", "origin", "process")


def failure_context(failures: pl.DataFrame) -> pl.DataFrame:
    """Lifecycle rows for records of the kinds `error`, `engine_death` and `shutdown`."""
    engine = pl.coalesce(
        *(pl.when(MESSAGE.str.contains(p)).then(pl.lit(name)) for name, p in ENGINE_FRAMES.items()),
        *(pl.when(MESSAGE.str.contains(p)).then(pl.lit(name)) for name, p in _ENGINE_WORDS.items()),
        pl.when(pl.col("process").str.contains(_VLLM_PROCESS)).then(pl.lit("vllm")),
    )
    phase = (
        pl.when(MESSAGE.str.contains(_IN_MAIN_LOOP))
        .then(pl.lit("serving"))
        .when(MESSAGE.str.contains(f"{_IN_STARTUP}|{_IN_IMPORT}"))
        .then(pl.lit("starting"))
    )
    found = failures.select(*_COLUMNS, engine=engine, phase=phase).drop_nulls("engine")
    context = found.select(*_COLUMNS, kind=pl.lit("context"), message=pl.struct("engine", "phase").struct.json_encode())
    return pl.concat([_once_a_minute(context), _features(failures)])


def line_context(others: pl.DataFrame) -> pl.DataFrame:
    """Lifecycle rows for records of the kind `other`."""
    found = others.filter(MESSAGE.str.contains(f"^(?:{_STARTUP_LINE}|{_FEATURE})"))
    if found.is_empty():
        return found
    progress = found.filter(MESSAGE.str.contains(f"^(?:{_STARTUP_LINE})"))
    context = progress.select(*_COLUMNS, kind=pl.lit("context"), message=pl.lit('{"phase":"starting"}'))
    return pl.concat([_once_a_minute(context), _features(found)])


def _features(records: pl.DataFrame) -> pl.DataFrame:
    rows = records.select(*_COLUMNS, kind=pl.lit("feature"), message=MESSAGE.str.extract(f"^(?:{_FEATURE})", 0))
    return _once_a_minute(rows.drop_nulls("message"))


def _once_a_minute(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.filter(pl.struct("origin", "message", pl.col("written_at").dt.truncate("1m")).is_first_distinct())
