-- runs: the runs that served a deployment in the period, the newest last.
select *, coalesce(ended_at, last_seen_at) as last_at
from server_runs
where
    deployment = $deployment and started_at < $until and coalesce(ended_at, last_seen_at + interval 1 day) > $since
    and end_reason is distinct from 'startup_failure'
order by started_at, server
