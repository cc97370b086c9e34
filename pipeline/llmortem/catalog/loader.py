"""Every cause: the built-in files, and those in the user's folders."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, get_args

from llmortem.catalog.files import FOLDER, as_model, read_toml
from llmortem.catalog.model import Cause, Family, Signature
from llmortem.errors import LlmortemError

_LISTS = ("signature", "advice", "fact", "look_alike")


def _cause_files(folders: Iterable[Path]) -> list[Path]:
    return [path for folder in folders for path in sorted(folder.glob("[!.]*.toml"))]


def _require_valid_patterns(cause: Cause, path: Path) -> None:
    for signature in cause.signatures:
        try:
            for pattern in (
                *signature.wordings,
                signature.unless_message,
                signature.exception,
                signature.frame,
                signature.unless_frame,
            ):
                re.compile(pattern)
        except re.error as error:
            raise LlmortemError(f"{path}: the signature {signature.id} has a broken pattern: {error}.") from None


@lru_cache(maxsize=4)
def _read(user_files: tuple[tuple[Path, int], ...]) -> dict[str, Cause]:
    """A user's file with the name of a built-in one adds its entries before that file's, and replaces its keys."""
    values: dict[str, dict[str, Any]] = {}
    causes = {}
    for path in (*_cause_files([FOLDER / "causes"]), *(path for path, _ in user_files)):
        earlier, added = values.get(path.stem, {}), read_toml(path)
        lists = {key: added[key] + earlier[key] for key in _LISTS if key in earlier and type(added.get(key)) is list}
        values[path.stem] = earlier | added | lists | {"id": path.stem}
        causes[path.stem] = as_model(values[path.stem], Cause, path)
        if FOLDER not in path.parents:
            _require_valid_patterns(causes[path.stem], path)
    in_order = sorted(causes.values(), key=lambda cause: (get_args(Family).index(cause.family), cause.order, cause.id))
    return {cause.id: cause for cause in in_order}


class Catalogue(Mapping[str, Cause]):
    """Cause id to cause, in the order in which ties are settled. The files are read on first use."""

    def __init__(self) -> None:
        self.user_files: tuple[tuple[Path, int], ...] = ()

    def use_folders(self, folders: Iterable[str]) -> None:
        """Set the user's folders of cause files, for this process."""
        paths = [Path(folder) for folder in folders]
        if absent := [path for path in paths if not path.is_dir()]:
            raise LlmortemError(f"{absent[0]} is not a folder. Correct `cause_folders` in llmortem.toml.")
        self.user_files = tuple((path, path.stat().st_mtime_ns) for path in _cause_files(paths))
        if self.user_files:
            # A fault in one of them is reported before any work is done.
            _read(self.user_files)

    def __getitem__(self, cause_id: str) -> Cause:
        """A lake may hold the id of a user's cause whose file is not in use now. That gets a cause with no traits."""
        return _read(self.user_files).get(cause_id) or Cause(
            id=cause_id, family="Fallback", title=cause_id, mechanism="Its file is in none of the `cause_folders`.",
            fix_text="",
        )  # fmt: skip

    def __contains__(self, cause_id: object) -> bool:
        return cause_id in _read(self.user_files)

    def __iter__(self) -> Iterator[str]:
        return iter(_read(self.user_files))

    def __len__(self) -> int:
        return len(_read(self.user_files))

    def having(self, trait: str) -> list[str]:
        """The ids of the causes that have a trait."""
        return [cause.id for cause in self.values() if getattr(cause, trait)]

    def signature(self, rule: str | None) -> Signature | None:
        """The signature that a finding's `rule` names, if it names one."""
        return self[rule.partition(".")[0]].signature(rule) if rule else None

    def blamed_for(self, symptom: str) -> str:
        return next(cause.id for cause in self.values() if symptom in cause.blamed_for)

    @property
    def digest(self) -> str:
        """Changes whenever any of the catalogue's files does."""
        digest = hashlib.blake2b(self._built_in_digest, digest_size=8)
        for path, _ in self.user_files:
            digest.update(path.name.encode() + path.read_bytes())
        return digest.hexdigest()

    @cached_property
    def _built_in_digest(self) -> bytes:
        paths = sorted(FOLDER.rglob("*.toml"))
        return hashlib.blake2b(b"".join(path.read_bytes() for path in paths)).digest()


CAUSES = Catalogue()
