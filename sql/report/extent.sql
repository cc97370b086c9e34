-- extent: one row, with the first and the last moment between $since and $until that have data.
select min(started_at) as since, max(started_at) + interval 10 seconds as until
from timeline
where started_at >= $since and started_at < $until
