-- faults: when a deployment's engines were not at their usual speed.
select started_at, ended_at
from incidents
where deployment = $deployment and list_contains($causes, cause) and ended_at > $since and started_at < $until
