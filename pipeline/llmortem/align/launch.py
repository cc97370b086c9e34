"""A server's version and settings, from its start-up records.

Arguments are printed as Python reprs with nested objects, which no parser takes, so they are split by bracket depth.
"""

import ast
import json
import re
import warnings
from typing import Any

from llmortem.text.redact import MASK, SECRET_NAME

_PIECE = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[(\[{]|[)\]}]|,|[^'"(\[{)\]},]+|.""", re.DOTALL)
_PAIR = re.compile(r"\s*(?:'(\w+)': |(\w+)=)(.*)", re.DOTALL)
# The engine's own line also lists compiler and cache details that differ from start to start.
_CACHE_LABELS = ("enable_prefix_caching", "gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override")
_CONFIG_KEYS = (
    "model", "served_model_name", "dtype", "max_seq_len", "quantization", "kv_cache_dtype", "tensor_parallel_size",
    "pipeline_parallel_size", "data_parallel_size", "enforce_eager", "enable_prefix_caching", "speculative_config",
    "enable_chunked_prefill", "chunked_prefill_enabled", "disable_custom_all_reduce", "decode_context_parallel_size",
    "trust_remote_code", "load_format", "device_config",
)  # fmt: skip
_RENAMED = {
    "max_seq_len": "max_model_len", "context_length": "max_model_len", "model_tag": "model", "model_path": "model",
    "chunked_prefill_enabled": "enable_chunked_prefill", "kv_cache_memory": "kv_cache_memory_bytes",
}  # fmt: skip
_FIGURES = {
    "version": r"(?:version:? |engine \(v)(\d[^\s,)]*)",
    "model": r"(?:serving model |█ +model +)(\S+)",
    "architecture": r"Resolved architecture: (\w+)",
    "max_model_len": r"(?:Using max model len |^max_seq_len=|context_len=)(\d+)",
    "kv_cache_tokens": r"(?:KV cache size: |max_total_num_tokens=)([\d,]*\d)",
    "kv_cache_blocks": r"^# \w+ blocks: (\d+)",
    "kv_cache_dtype": r"Using (\w+) data type to store kv cache",
    "max_num_seqs": r"(?:Defaulting max_num_seqs to |^max_total_num_tokens.*max_running_requests="
    r"|^max_seq_len.*max_batch_size=)(\d+)",
    "checkpoint_dtype": r"Casting torch\.(\w+) to ",
    "dtype": r"Casting torch\.\w+ to torch\.(\w+)",
    "reasoning_parser": r"reasoning_(?:parser|backend)='(\w+)'",
    "structured_outputs_backend": r"(?:OutputsConfig\(backend|DecodingConfig\((?:guided_decoding_)?backend)='(\w+)'",
}
_FEATURES = {
    "platform": r"^Automatically detected platform (\w+)",
    "kv_connector": r"^Creating v1 connector with name: (\w+)",
    "attention_backend": r"^Using (?:AttentionBackendEnum\.)?([A-Z0-9_]+(?= attention backend| backend)"
    r"|(?:\w+ )?(?:Flash ?Attention|FlashInfer|FlexAttention|Triton(?: Attention)?|XFormers|\w* ?MLA)(?= backend))",
    "moe_backend": r"^Using '?([\w ]+?)'?(?: \w+)? MoE backend",
    "nccl_version": r"^vLLM is using nccl==([\d.]*\d)",
}
_DEFAULT_BLOCK_TOKENS = 16


def split_pairs(text: str) -> dict[str, Any]:
    """`a=1, b=F(c=2)` or `'a': 1, 'b': [2]`, up to the bracket that closes the list."""
    items, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in "([{") - (piece in ")]}")
        if depth < 0:
            break
        if piece == "," and depth == 0:
            items.append("")
        else:
            items[-1] += piece
    pairs = filter(None, map(_PAIR.match, items))
    return {pair[1] or pair[2]: _value(pair[3].strip()) for pair in pairs}


def _value(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return re.sub(r" at 0x[0-9a-f]+", "", text).removeprefix("torch.")[:500]


def read_settings(kind: str, message: str) -> dict[str, Any]:
    """What one start-up record says. `engine` and `version` are among the keys."""
    found: dict[str, Any] = {}
    if kind in ("launch", "context"):
        given = json.loads(message)
        found = {_RENAMED.get(key, key): value for key, value in given.pop("flags", {}).items()} | given
        return {key: value for key, value in found.items() if value is not None and key != "phase"}
    if kind == "feature":
        # The dump after a crash repeats the engine's start-up line.
        return read_settings("config", message) if message.startswith("Dumping") else _read_feature(message)
    if kind == "cache_config":
        labels = json.loads(message)
        sizes = [labels.get(name, "") for name in ("num_gpu_blocks", "block_size")]
        tokens = int(sizes[0]) * int(sizes[1]) if all(size.isdecimal() for size in sizes) else None
        found = {"kv_cache_tokens": tokens, "kv_cache_dtype": labels.get("cache_dtype")}
    elif opening := re.match(r"args: Namespace\(|non-default args: \{|server_args=\w*[({]", message):
        found = split_pairs(message[opening.end() :])
    elif kind == "config":
        found = {
            key: value
            for key, value in split_pairs(message.partition("with config: ")[2]).items()
            if key in _CONFIG_KEYS
        }
    found = {
        _RENAMED.get(key, key): MASK if SECRET_NAME.search(key) and value else value
        for key, value in found.items()
        if value not in (None, "")
    }
    for name, pattern in _FIGURES.items():
        if (kind != "args" or name != "version") and (figure := re.search(pattern, message)):
            is_count = name.startswith(("max_", "kv_cache_t", "kv_cache_b"))
            found.setdefault(name, int(figure[1].replace(",", "")[:18]) if is_count else figure[1])
    if kind in ("start", "args", "config"):
        is_sglang, is_tensorrt = message.startswith("server_args"), message.startswith("TensorRT")
        found["engine"] = "sglang" if is_sglang else "tensorrt-llm" if is_tensorrt else "vllm"
    return found


def _read_feature(message: str) -> dict[str, Any]:
    matches = {name: re.search(pattern, message) for name, pattern in _FEATURES.items()}
    found: dict[str, Any] = {name: match[1] for name, match in matches.items() if match}
    if message.startswith("Asynchronous scheduling"):
        found["async_scheduling"] = message.endswith("enabled")
    if budget := re.search(r"max_num_batched_tokens=(\d{1,18})", message):
        found["max_num_batched_tokens"] = int(budget[1])
    if "aiter" in message.lower():
        found["aiter"] = True
    return found


def _implied(settings: dict[str, Any]) -> dict[str, Any]:
    """The features that flags and variables turn on, under the names that the log's own lines give them."""
    found: dict[str, Any] = {}
    if connector := re.search(r"kv_connector\W+(\w+)", str(settings.get("kv_transfer_config"))):
        found["kv_connector"] = None if connector[1] == "None" else connector[1]
    if any(str(settings.get(name)).lower() in ("1", "true") for name in ("VLLM_ROCM_USE_AITER", "SGLANG_USE_AITER")):
        found["aiter"] = True
    found["attention_backend"] = settings.get("VLLM_ATTENTION_BACKEND")
    device = settings.pop("device_config", None) or settings.get("device")
    # PyTorch calls AMD's GPUs `cuda` too.
    is_rocm = found.get("aiter") or settings.get("aiter") or settings.get("rocm_version")
    found["platform"] = "rocm" if is_rocm else device if device in ("cpu", "xpu", "tpu", "npu", "hpu") else None
    return {key: value for key, value in found.items() if value}


def merge_settings(records: list[tuple[str, str]]) -> dict[str, Any]:
    """One run's settings. What the engine resolved replaces what was asked for, such as `dtype=auto`."""
    settings: dict[str, Any] = {}
    weaker: dict[str, Any] = {}
    has_args = any(kind == "args" for kind, _ in records)
    for kind, message in sorted(records, key=lambda record: (record[0] != "cache_config", record[0] == "launch")):
        if kind in ("launch", "context"):
            # The log lists every flag that was given, so beside it a pasted command is for some other start.
            given = json.dumps(json.loads(message) | {"flags": {}}) if has_args else message
            weaker |= read_settings(kind, given)
            continue
        found = read_settings(kind, message)
        if kind == "cache_config" and len(records) == 1:
            # Beside a log these would only add defaults, and a run without metrics would then seem to differ.
            labels = json.loads(message)
            found |= {name: _value(labels[name]) for name in _CACHE_LABELS if labels.get(name)}
        # Each data-parallel rank of a dense model logs its own size as 1.
        for first_wins in ("version", "served_model_name", "data_parallel_size"):
            if first_wins in settings:
                found.pop(first_wins, None)
        settings |= found
    if weaker.get("engine") != settings.get("engine", weaker.get("engine")):
        weaker.pop("version", None)
    settings = weaker | settings
    settings = _implied(settings) | settings
    if "kv_cache_blocks" in settings:
        block = settings.get("block_size")
        settings.setdefault(
            "kv_cache_tokens",
            settings["kv_cache_blocks"] * (block if isinstance(block, int) else _DEFAULT_BLOCK_TOKENS),
        )
    if "max_running_requests" in settings:
        settings.setdefault("max_num_seqs", settings["max_running_requests"])
    return settings


def served_names(settings: dict[str, Any]) -> list[str]:
    """The names that clients may use for the model, the usual one first."""
    names = settings.get("served_model_name") or []
    return [str(name) for name in (*(names if isinstance(names, list) else [names]), settings.get("model")) if name]
