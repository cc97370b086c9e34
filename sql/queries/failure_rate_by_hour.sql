-- When did requests fail?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
select
    date_trunc('hour', started_at) as hour,
    count(*) as requests,
    count(cause) as failed,
    count(cause) / count(*) as failure_rate,
    mode(cause) as top_cause
from requests
where
    is_served is not false
    and ($server::varchar is null or $server::varchar in (server, deployment))
    and ($since::timestamptz is null or started_at >= $since::timestamptz)
    and ($until::timestamptz is null or started_at < $until::timestamptz)
group by hour
order by hour
