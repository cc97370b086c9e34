"""The tables that follow an incident after it is found: whether it has ended, came back, or was fixed."""

from llmortem.lake.schema import FLAG, FLOAT, INSTANT, INT, TEXT, Column, Table

_PROBLEM = Column("problem_id", TEXT, "Shared by the incidents of one fault on one deployment, across days.")

INCIDENT_STATES = Table("incident_states", "One row per incident: is it still open, and has it happened before?", (
    Column("incident_id", TEXT, "The incident."),
    Column("is_open", FLAG, "False once its deployment has given enough data without a sign of it on any replica."),
    Column("data_until", INSTANT, "How far its deployment's data reaches."),
    _PROBLEM,
    Column("nth", INT, "How often its problem has struck, up to its own end. Replicas hit together count once."),
    Column("previous_at", INSTANT, "When the problem's incident before it began."),
    Column("changes_since", TEXT, "What rollouts changed from then, or from its own start, until its end."),
), key=("incident_id",))  # fmt: skip

FIXES = Table("fixes", "One row per incident and the rollout that followed it: did the fault stay away?", (
    Column("incident_id", TEXT, "The problem's last incident before the rollout, by its `group_id`."),
    _PROBLEM,
    Column("deployment", TEXT, "The deployment."),
    Column("cause", TEXT, "The cause that is watched for."),
    Column("rollout_id", TEXT, "The rollout."),
    Column("rolled_out_at", INSTANT, "When its last replica was ready."),
    Column("changes", TEXT, "What it changed; null if no change is visible."),
    Column("outcome", TEXT, "`held`, `too_early` or `came_back`."),
    Column("served_s", FLOAT, "Time with traffic since the rollout, until the fault came back or for up to 14 days."),
    Column("expected", FLOAT, "How often the fault would have struck in that time, at its earlier rate."),
    Column("came_back_at", INSTANT, "When it was seen after the rollout."),
), key=("incident_id",))  # fmt: skip
