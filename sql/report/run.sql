-- run: the run of $server at the time $at, else its first. No row if it has none.
from server_runs
where server = $server
order by started_at > $at, abs(epoch(started_at) - epoch($at::timestamptz))
limit 1
