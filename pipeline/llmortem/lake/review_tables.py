"""The table of settings that deserve a change although nothing has failed."""

from llmortem.lake.schema import INSTANT, INT, TEXT, Column, Table

WORTH_CHANGING = Table("worth_changing", "One row per server and setting that is worth changing in its latest run.", (
    Column("server", TEXT, "The server."),
    Column("deployment", TEXT, "Its deployment."),
    Column("run_started_at", INSTANT, "When the run began."),
    Column("rule", TEXT, "The entry of the catalogue."),
    Column("stake", TEXT, "What suffers: `start`, `answers`, `speed`, `cost` or `tidiness`."),
    Column("title", TEXT, "What is amiss."),
    Column("evidence", TEXT, "What shows it."),
    Column("change", TEXT, "What to change, in the flags of the server's release."),
    Column("gain", TEXT, "What that would bring, where the data tells."),
    Column("source", TEXT, "`launch`, `log` or `traffic`."),
    Column("seen_at", INSTANT, "When a log said so."),
    Column("path", TEXT, "The file that shows it."),
    Column("line", INT, "The line there."),
), key=("server", "rule"))  # fmt: skip
