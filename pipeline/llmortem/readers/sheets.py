"""CSV as spreadsheets save it: any separator, a title above the header, local spellings of numbers and dates."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import polars as pl

from llmortem.errors import RefusedError
from llmortem.readers.base import WALL_TIME, Parsed, distinct
from llmortem.readers.times import epoch_instant, iso_instant, parse_time
from llmortem.settings import MIB

_SEPARATORS = ",;\t|"
TIME_TITLE = re.compile(
    r"(?i)^_?(?:time(?!_to_|_per_|out)|date|ts(?![a-z])|elapsed|epoch|unix|sampled_at|scraped_at|@timestamp|wall_?(?:time|clock)"
    r"|(?:t|at|rel|t_rel|offset|utc|iso)(?:_(?:s|secs?|seconds|ms))?$|sec(?:ond)?s$)"
)
_EMPTY = ["", "null", "none", "undefined", "n/a", "#n/a", "na", "-", "nan"]
_DAY_MONTH = r"^(\d{1,2})([/.-])(\d{1,2})[/.-](?:\d{4}|\d\d)\b"
_SCALES = {"%": 0.01, "k": 1e3, "K": 1e3, "Mil": 1e6, "Bil": 1e9, "ms": 1e-3, "s": 1.0, "min": 60.0}
_NUMBER = rf"^([-+−]?[\d.,'\s]*\d(?:[eE][-+]?\d+)?|[-+]?[Ii]nf)\s*({'|'.join(_SCALES)})?$"
# Spreadsheets count days from this one. Serials in this range are the years 1998 to 2119.
_SERIAL_EPOCH_DAYS, _SERIAL_RANGE = 25569, (36_000, 80_000)
csv.field_size_limit(256 * MIB)


def find_layout(text: str) -> tuple[str, int] | None:
    """The separator and the number of columns, if most of these lines are a table."""
    lines = [line for line in text.splitlines()[:60] if line.strip()]
    best = None
    for separator in _SEPARATORS:
        try:
            widths = Counter(len(row) for row in csv.reader(lines, delimiter=separator, skipinitialspace=True))
        except csv.Error:
            continue
        width, rows = max(((w, n) for w, n in widths.items() if w > 1), key=lambda item: item[::-1], default=(0, 0))
        if rows >= max(2, 0.6 * widths.total()) and (best is None or (rows, width) > best[0]):
            best = ((rows, width), separator)
    return (best[1], best[0][1]) if best else None


@dataclass(frozen=True)
class Sheet:
    titles: list[str]
    rows: pl.DataFrame
    """`line`, and a text column for each title. Empty cells are null."""
    as_written: pl.DataFrame
    """The same with each cell untouched, for text in which whitespace and "None" mean something."""
    separator: str
    date_order: str | None

    def with_rows(self, rows: pl.DataFrame) -> "Sheet":
        return replace(self, rows=rows)

    def time_title(self) -> str | None:
        titles = [title for title in self.titles if TIME_TITLE.match(title)]
        return min(titles, key=lambda title: title.lower() != "date", default=None)

    def numeric_titles(self) -> set[str]:
        """Of the columns in which at least half of the filled cells are numbers."""
        is_numeric = 2 * pl.col("digits").count() >= pl.col("cell").count()
        columns = self._cells.group_by("column").agg(is_numeric=is_numeric).filter(~pl.col("is_numeric"))
        return set(self.titles) - {self.titles[column] for column in columns["column"]}

    def numbers(self, title: str, parsed: Parsed) -> pl.Series:
        return self.stacked_numbers([title], parsed)

    def stacked_numbers(self, titles: list[str], parsed: Parsed) -> pl.Series:
        """The numbers of these columns, one column after another. A sheet may have thousands, so all go at once."""
        cells, digits = _stacked(self.rows, titles), pl.col("digits")
        comma, point = pl.col("shows_comma").any().over("column"), pl.col("shows_point").any().over("column")
        is_open = (comma == point) & digits.str.contains("[,.]")
        by_sheet = self._has_decimal_comma if cells.select(is_open.any()).item() else None
        if by_sheet is None and self.separator != ",":
            unsure = cells.filter(is_open, digits.str.contains("," if self.separator != ";" else "[,.]"))
            for cell, column, line in unsure.select("cell", "column", "line").head(1).iter_rows():
                raise RefusedError(
                    f"{cell!r} under {titles[column]!r} could have a decimal mark or a thousands separator, and "
                    "no other cell settles it. Export the numbers unformatted.",
                    line,
                )
        has_decimal_comma = pl.when(comma != point).then(comma).otherwise(bool(by_sheet))
        cells = cells.with_columns(value=pl.when(has_decimal_comma).then("with_comma").otherwise("with_point"))
        failed = cells.filter(pl.col("value").is_null(), pl.col("cell").is_not_null()).select("line", "column")
        parsed.rejects += [(line, f"{titles[column]!r} is not a number") for line, column in failed.iter_rows()]
        return cells["value"]

    @cached_property
    def _cells(self) -> pl.DataFrame:
        return _stacked(self.rows, self.titles)

    @property
    def _has_decimal_comma(self) -> bool | None:
        """None if no cell of the sheet tells, or they disagree."""
        comma, point = self._cells["shows_comma"].any(), self._cells["shows_point"].any()
        return bool(comma) if comma != point else None

    def times(self, title: str, parsed: Parsed) -> pl.DataFrame:
        """The column as `written_at` and `clock`."""
        cells = self.rows[title]
        clock_title = next((other for other in self.titles if other.lower() == "time"), None)
        if title.lower() == "date" and clock_title and self.rows[clock_title].str.contains(r"^\d\d?:").any():
            cells = cells + " " + self.rows[clock_title]
        if cells.drop_nulls().str.contains(r"^[-+]?[\d.,'\s]+(?:[eE]\+?\d+)?$").all():
            return self._numeric_times(title, self.numbers(title, parsed))
        frame = cells.to_frame("text").with_columns(instant=iso_instant(pl.col("text")))
        day_first = self._is_day_first(cells)
        rest = frame.filter(pl.col("instant").is_null())["text"].drop_nulls().unique()
        other_times = pl.DataFrame(
            [(text, *written) for text in rest if (written := parse_time(text, day_first=day_first))],
            schema={"text": pl.String, "written_at": WALL_TIME, "clock": pl.String},
            orient="row",
        )
        return frame.join(other_times, on="text", how="left", maintain_order="left").select(
            written_at=pl.coalesce("instant", "written_at"), clock=pl.col("clock").fill_null("utc")
        )

    def _numeric_times(self, title: str, numbers: pl.Series) -> pl.DataFrame:
        frame, number = numbers.to_frame("number"), pl.col("number")
        instants = frame.select(written_at=epoch_instant(number), clock=pl.lit("utc"))
        if instants["written_at"].count():
            return instants
        if numbers.is_between(*_SERIAL_RANGE).all() and (numbers.max() or 0) - (numbers.min() or 0) < 400:  # type: ignore[operator]
            seconds, clock = ((number - _SERIAL_EPOCH_DAYS) * 86400).round(3), "local"
        else:
            seconds, clock = number / (1000 if re.search(r"\bms\b|_ms", title) else 1), "undated"
        moment = pl.when(seconds.is_between(0, 6e9)).then(seconds * 1e6).cast(pl.Int64, strict=False).cast(WALL_TIME)
        return frame.select(written_at=moment, clock=pl.lit(clock))

    def _is_day_first(self, cells: pl.Series) -> bool:
        parts = cells.str.extract_groups(_DAY_MONTH).struct.unnest()
        first, second = (parts[group].cast(pl.Int64, strict=False) for group in ("1", "3"))
        if (first > 12).any() != (second > 12).any():
            return bool((first > 12).any())
        if self.date_order or (parts["2"] == ".").any():
            return self.date_order != "mdy"
        unsure = (first != second).arg_true()
        if unsure.is_empty():
            return False
        raise RefusedError(
            f"{cells[unsure[0]]!r} could have the day or the month first, and no other row settles it. "
            'Set date_order = "dmy" or "mdy" in llmortem.toml, then run again.',
            self.rows["line"][unsure[0]],
        )


def _stacked(rows: pl.DataFrame, titles: list[str]) -> pl.DataFrame:
    """A row for each cell of these columns, with its value `with_comma` and `with_point` as the decimal mark."""
    cells = pl.concat([pl.Series("cell", [], pl.String), *(rows[title] for title in titles)], rechunk=True)
    texts, text_at = distinct(cells.fill_null(""))
    cell, digits = pl.col("cell"), pl.col("digits")
    # Most cells are plain numbers, which need no pattern.
    is_plain = cell.cast(pl.Float64, strict=False).is_not_null()
    parts = pl.when(~is_plain).then(cell).str.extract_groups(_NUMBER).struct
    written = parts.field("1").str.replace_all(r"['\s]", "").str.replace("−", "-")
    read = texts.to_frame().select(
        digits=pl.when(is_plain).then(cell).otherwise(written),
        scale=parts.field("2").replace_strict(_SCALES, default=1.0, return_dtype=pl.Float64),
    )
    # A mark that three digits do not follow, or that follows a lone 0, cannot group thousands.
    shows_comma, shows_point = (
        digits.str.contains(rf"{m}(?:\d\d?|\d{{4,}})(?:$|[eE])|^-?0{m}|\d{{4}}{m}|{o}\d{{3}}{m}")
        for m, o in ((",", r"\."), (r"\.", ","))
    )
    with_comma = digits.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
    read = read.select(
        "digits", shows_comma=shows_comma, shows_point=shows_point,
        with_comma=with_comma.cast(pl.Float64, strict=False) * pl.col("scale"),
        with_point=digits.str.replace_all(",", "", literal=True).cast(pl.Float64, strict=False) * pl.col("scale"),
    )  # fmt: skip
    position = pl.int_range(pl.len(), dtype=pl.UInt32)
    return read[text_at].with_columns(
        cells, column=position // max(rows.height, 1), line=pl.lit(rows["line"]).gather(position % max(rows.height, 1))
    )


def sheet_of(rows: list[tuple[int, dict[str, Any]]], date_order: str | None) -> Sheet:
    """Flat JSON objects with their lines, as the table that a CSV of them would be."""
    titles = [title for title in dict.fromkeys(key for _, row in rows for key in row) if _own_title(title) == title]
    cells = {title: [None if (value := row.get(title)) is None else str(value) for _, row in rows] for title in titles}
    frame = pl.DataFrame(cells, dict.fromkeys(titles, pl.String)).with_columns(
        line=pl.Series([line for line, _ in rows])
    )
    return Sheet(titles, frame, frame, ",", date_order)


def _own_title(title: str) -> str:
    """Titles become column names, so they may not be taken for a pattern or for one of this reader's own columns."""
    return f"{title} " if title in ("line", "written_at", "clock", "*") or title.startswith("^") else title


def read_sheet(text: str, date_order: str | None, parsed: Parsed) -> Sheet:
    separator, width = find_layout(text[:MIB]) or (",", 1)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    titles: list[str] = []
    rows, line = [], 1
    try:
        for written in reader:
            start, line = line, reader.line_num + 1
            cells = [cell.strip() for cell in written]
            if not any(cells) or cells == titles or cells[0].startswith(("#", "```")):
                continue
            if not titles:
                if len(cells) >= width - 1 and sum(map(bool, cells)) >= max(2, width / 2):
                    titles = cells
            elif any(cells[len(titles) :]) or len(cells) < len([*filter(None, titles)]):
                parsed.rejects.append((start, f"has {len(cells)} cells, and the header has {len(titles)}"))
            else:
                rows.append([str(start), *written, *[""] * len(titles)][: len(titles) + 1])
    except csv.Error as error:
        raise RefusedError(f"not valid CSV ({error}). Export it again.", line) from None
    kept = {index: title for index, title in enumerate(titles, 1) if title}
    if repeated := [title for title, count in Counter(kept.values()).items() if count > 1]:
        raise RefusedError(
            f"several columns are called {repeated[0]!r}. Export with the pod or instance in the legend."
        )
    kept = {index: _own_title(title) for index, title in kept.items()}
    lines = pl.Series("line", [int(row[0]) for row in rows], pl.Int64)
    columns = list(zip(*rows, strict=True)) or [()] * (len(titles) + 1)
    stacked = pl.Series([cell for index in kept for cell in columns[index]], dtype=pl.String)
    stripped = stacked.str.strip_chars()
    tidy = stripped.set(stripped.str.to_lowercase().is_in(_EMPTY), None)
    frames = (
        pl.DataFrame([lines, *(one.slice(n * len(rows), len(rows)).alias(t) for n, t in enumerate(kept.values()))])
        for one in (tidy, stacked)
    )
    return Sheet(list(kept.values()), next(frames), next(frames), separator, date_order)
