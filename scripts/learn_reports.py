"""Fits catalog/likeness.parquet to the public bug reports that report_labels.csv names. It needs scikit-learn.

    python scripts/learn_reports.py FOLDER

FOLDER holds `vllm-N.txt` and `sglang-N.txt` for issue N of that engine's tracker: its title, a blank line and its body.
The labels are model-labelled, from a shortened text of each report and without its thread.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix
from sklearn.svm import LinearSVC

from llmortem.measures.likeness import WEIGHTS, strength, terms_of

LABELS = Path(__file__).with_name("report_labels.csv")
FEWEST_REPORTS_OF_CAUSE = 15
# A word of fewer reports teaches nothing, and may be somebody's name.
FEWEST_REPORTS_OF_TERM = 4
# Dropping the weights under this costs a third of a point, and makes the file seven times smaller.
SMALLEST_WEIGHT = 0.05


def learned(reports: pl.DataFrame) -> pl.DataFrame:
    """From reports with their `text` and `cause`."""
    reports = reports.filter(pl.len().over("cause") >= FEWEST_REPORTS_OF_CAUSE)
    each = (terms_of(text.splitlines()).with_columns(report=at) for at, text in enumerate(reports["text"]))
    used = pl.concat(each)
    rarity = (((1 + reports.height) / (1 + pl.col("len"))).log() + 1).round(1).cast(pl.Float32)
    terms = used.group_by("part", "term").len().filter(pl.col("len") >= FEWEST_REPORTS_OF_TERM).sort("part", "term")
    terms = terms.select("part", "term", rarity=rarity)
    cells = used.join(terms.with_row_index(), on=["part", "term"]).with_columns(value=strength("report"))
    matrix = csr_matrix((cells["value"], (cells["report"], cells["index"])), (reports.height, terms.height))
    model = LinearSVC(C=0.4, random_state=0).fit(matrix, reports["cause"].to_numpy())
    weights = np.vstack([np.where(abs(model.coef_.T) < SMALLEST_WEIGHT, 0, model.coef_.T), model.intercept_])
    terms = pl.concat([terms, pl.DataFrame({"part": "prior"})], how="diagonal")
    return terms.hstack(pl.DataFrame((weights * 100).round().astype(np.int16), list(model.classes_), orient="row"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--labels", type=Path, default=LABELS)
    arguments = parser.parse_args()
    labels = pl.read_csv(arguments.labels)
    texts = [(arguments.folder / f"{name}.txt").read_text(encoding="utf-8") for name in labels["report"]]
    learned(labels.with_columns(text=pl.Series(texts))).write_parquet(WEIGHTS, compression_level=19)


if __name__ == "__main__":
    main()
