"""Special tokens, from a checkpoint's tokenizer_config.json and generation_config.json."""

import json
import re
from typing import Any

import polars as pl

from llmortem.lake.tables import MODEL_TOKENS
from llmortem.text.names import TURN_END


def model_tokens(files: pl.DataFrame) -> pl.DataFrame:
    """Rows of `model_tokens` from records with `server`, `message` and `path`."""
    rows = []
    for (server,), server_files in files.sort("path").partition_by("server", as_dict=True).items():
        rows += [
            {"server": server, **row}
            for row in _tokens(
                [(path, json.loads(text)) for path, text in server_files.select("path", "message").iter_rows()]
            )
        ]
    return MODEL_TOKENS.frame(rows)


def _tokens(files: list[tuple[str, dict[str, Any]]]) -> list[dict[str, Any]]:
    names: dict[int, tuple[str, str]] = {}
    stops: dict[int, str] = {}
    template, eos, has_generation_config = "", None, False
    for path, file in files:
        added = file.get("added_tokens_decoder")
        for id_, token in added.items() if isinstance(added, dict) else []:
            if id_.isdecimal() and len(id_) < 10 and isinstance(token, dict):
                names[int(id_)] = (str(token.get("content")), path)
        ids = file.get("eos_token_id")
        # A model's config.json has an `eos_token_id` too, but generation_config.json is the one that counts.
        if ids is not None and "architectures" not in file:
            has_generation_config = True
            stops |= {
                id_: path
                for id_ in (ids if isinstance(ids, list) else [ids])
                if isinstance(id_, int) and 0 <= id_ < 10**9
            }
        template += str(file.get("chat_template") or "")
        named_eos = file.get("eos_token")
        eos = (named_eos.get("content") if isinstance(named_eos, dict) else named_eos) or eos
    rows = []
    for id_ in sorted(names.keys() | stops.keys()):
        token, path = names.get(id_) or (None, stops[id_])
        ends_turn = (
            token is not None and re.fullmatch(TURN_END, token) is not None and (not template or token in template)
        )
        is_stop = (id_ in stops or token == eos) if has_generation_config else None
        rows.append({"token_id": id_, "token": token, "is_stop": is_stop, "ends_turn": ends_turn, "path": path})
    return rows
