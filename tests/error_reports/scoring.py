"""What is wrong with one report's diagnosis. Worker processes import it, which they cannot do with `__main__`."""

import json
import re
import tempfile
from pathlib import Path

from llmortem.lake.store import Lake
from llmortem.lake.tables import INCIDENTS
from tests.lakes import analyse


def faults(case):
    expected = json.loads((case / "expected.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        # The copy has a neutral name, so that a case's name cannot give its answer away.
        lake, inputs = Path(folder) / "lake", Path(folder) / "input"
        inputs.mkdir()
        for path in (case / "input").iterdir():
            (inputs / path.name).write_bytes(path.read_bytes())
        analyse(lake, inputs)
        incidents = Lake(lake).read(INCIDENTS).select("cause", "confidence", "next_step").rows()
    wanted = [set(choices.split("|")) for choices in expected["causes"]]
    allowed = {cause for choices in (*expected["causes"], *expected["also_ok"]) for cause in choices.split("|")}
    found, advice = {cause for cause, _, _ in incidents}, "\n".join(step for _, _, step in incidents)
    wrong = [f"missed {' or '.join(sorted(choices))}" for choices in wanted if not choices & found]
    wrong += [f"wrongly reported {cause} ({sureness})" for cause, sureness, _ in incidents if cause not in allowed]
    return wrong or [
        *(f"does not advise /{p}/" for p in expected.get("advises", []) if not re.search(p, advice, re.I)),
        *(f"wrongly advises /{p}/" for p in expected.get("never_advises", []) if re.search(p, advice, re.I)),
    ]
