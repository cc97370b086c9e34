"""Reads the catalogue's TOML files into their models."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from llmortem.errors import LlmortemError

FOLDER = Path(__file__).parent
ModelT = TypeVar("ModelT")


class CatalogEntry(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table in a catalogue file. A mistyped key is an error."""


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LlmortemError(f"Cannot read {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise LlmortemError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def as_model(values: dict[str, Any], model: type[ModelT], path: Path) -> ModelT:
    try:
        return msgspec.convert(values, model)
    except msgspec.ValidationError as error:
        raise LlmortemError(f"{path}: {error}. docs/catalogue.md lists the keys of a cause file.") from None
