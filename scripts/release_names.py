"""Writes the flags and variables of an engine's releases to catalog/engines/names/, from the published wheels.

    python scripts/release_names.py vllm 0.37.0

adds one release, or several, to those that the file has. Each wheel is downloaded, read as text and deleted.
"""

import argparse
import ast
import re
import subprocess
import sys
import tempfile
import textwrap
import zipfile
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from llmortem.catalog.names import names_path, release_names

FLAG_FILES = {
    "vllm": r"vllm/(?:engine/arg_utils|entrypoints/(?:\w+/cli_args|cli/serve))\.py",
    "sglang": r"sglang/(?:srt/(?:server_args|arg_groups/fields/\w+)|cli/serve)\.py",
}
VARIABLES = {
    "vllm": (r"vllm/envs\.py", r'"(VLLM_[A-Z0-9_]+)"'),
    "sglang": (r"sglang/srt/.*\.py", r'"(SGL(?:ANG)?_[A-Z0-9_]+)"|(SGL(?:ANG)?_[A-Z0-9_]+) = \(?\s*Env'),
}
REMOVED_VARIABLES = re.compile(r"(?ms)^removed_environment_variables\b.*?^\}")
FLAG = re.compile(r"--[a-z][\w-]*")
# Each field of these classes becomes a flag.
FIELDS_ARE_FLAGS = re.compile(r"\w*FrontendArgs|ServerArgs")


def flags_in(source: str, *, all_fields: bool) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith((".add_argument", "Arg")):
            # A flag that only says that it was removed is not one that the release takes.
            if any(word.arg == "error_message" for word in node.keywords):
                continue
            given = [*node.args, *(word.value for word in node.keywords if word.arg in ("aliases", "cli_name"))]
            texts = (str(part.value) for value in given for part in ast.walk(value) if isinstance(part, ast.Constant))
            yield from filter(FLAG.fullmatch, texts)
        elif isinstance(node, ast.ClassDef) and (all_fields or FIELDS_ARE_FLAGS.fullmatch(node.name)):
            for field in node.body:
                if isinstance(field, ast.AnnAssign) and is_flag_field(node.name, field):
                    yield f"--{ast.unparse(field.target)}"


def is_flag_field(owner: str, field: ast.AnnAssign) -> bool:
    annotation = ast.unparse(field.annotation)
    is_exposed = annotation.startswith("A[") and not re.search("no_cli=True|cli_name=|error_message=", annotation)
    return ("Frontend" in owner or is_exposed) and not ast.unparse(field.target).startswith("_")


def names_in(engine: str, wheel: Path) -> set[str]:
    names: set[str] = set()
    variable_files, variable = VARIABLES[engine]
    with zipfile.ZipFile(wheel) as archive:
        for path in archive.namelist():
            if re.fullmatch(FLAG_FILES[engine], path):
                flags = flags_in(archive.read(path).decode(), all_fields="/fields/" in path)
                names |= {flag.replace("_", "-") for flag in flags}
            if re.fullmatch(variable_files, path):
                source = REMOVED_VARIABLES.sub("", archive.read(path).decode())
                names |= {found[found.lastindex or 0] for found in re.finditer(variable, source)}
    return names


def downloaded_names(engine: str, release: str) -> set[str]:
    with tempfile.TemporaryDirectory() as folder:
        options = ["--quiet", "--no-deps", "--no-cache-dir", "--only-binary=:all:", "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, f"{engine}=={release}"], check=True)
        return names_in(engine, next(Path(folder).glob("*.whl")))


def write(engine: str, by_release: dict[str, set[str]]) -> None:
    releases = sorted(by_release, key=Version)
    groups: dict[tuple[int, ...], list[str]] = {}
    for name in sorted(set().union(*by_release.values())):
        groups.setdefault(tuple(n for n, release in enumerate(releases) if name in by_release[release]), []).append(
            name
        )
    lines = ["# Written by scripts/release_names.py. After each [releases] come the names that only those have."]
    for places, names in sorted(groups.items()):
        lines.append(f"[{' '.join(releases[place] for place in places)}]")
        lines += textwrap.wrap(" ".join(names), 120, break_on_hyphens=False)
    names_path(engine).write_text("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=FLAG_FILES)
    parser.add_argument("releases", nargs="+")
    arguments = parser.parse_args()
    by_release = {str(release): set(names) for release, names in release_names(arguments.engine).items()}
    for release in arguments.releases:
        by_release[release] = downloaded_names(arguments.engine, release)
        write(arguments.engine, by_release)
        print(f"{arguments.engine} {release}: {len(by_release[release])} names", flush=True)


if __name__ == "__main__":
    main()
