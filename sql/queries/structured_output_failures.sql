-- Do requests with a grammar or schema fail more often than free text?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
select
    model,
    is_structured,
    count(*) as requests,
    count(cause) as failed,
    count(cause) / count(*) as failure_rate,
    count(*) filter (fsm_failures > 0) as with_fsm_failure
from requests
where
    is_served is not false
    and ($server::varchar is null or $server::varchar in (server, deployment))
    and ($since::timestamptz is null or started_at >= $since::timestamptz)
    and ($until::timestamptz is null or started_at < $until::timestamptz)
group by model, is_structured
order by model, is_structured
