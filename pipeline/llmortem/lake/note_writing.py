"""Changes one note in notes.toml, and keeps whatever else a person typed there."""

import tomlkit
from filelock import FileLock

from llmortem.lake.noted_views import NOTES_NAME
from llmortem.lake.notes import current_ids, load_notes
from llmortem.lake.store import Lake


def write_note(lake: Lake, ids: list[str], values: dict[str, object]) -> None:
    """`ids` are an incident's own id, and then those whose notes would also apply to it."""
    path = lake.root / NOTES_NAME
    with FileLock(lake.root / ".notes.lock"):
        # A faulty file is refused here, in the usual words.
        load_notes(lake)
        document = tomlkit.parse(path.read_bytes().decode("utf-8-sig")) if path.exists() else tomlkit.document()
        entries, new_ids = document.setdefault("incident", tomlkit.aot()), current_ids(lake)
        by_id = {new_ids.get(entry["id"], entry["id"]): entry for entry in entries}
        shared = (by_id[id_] for id_ in ids[1:] if id_ in by_id and not by_id[id_].get("this_replica_only"))
        if entry := by_id.get(ids[0]) or next(shared, None):
            entry.update(values)
        else:
            entries.append({"id": ids[0]} | values)
        # Not in scratch/, which a batch may be emptying.
        (temporary := lake.root / ".notes.tmp").write_bytes(tomlkit.dumps(document).encode())
        lake.install(temporary, path)
