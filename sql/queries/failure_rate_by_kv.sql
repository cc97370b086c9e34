-- Do requests fail more often when the KV cache is fuller?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- If empty: No request has a reading of the cache. It takes a trace, and the engine's log or metrics of the same time.
select
    least(floor(peak_kv_usage_ratio * 10), 9)::integer * 10 as kv_from_percent,
    kv_from_percent + 10 as kv_to_percent,
    count(*) as requests,
    count(cause) as failed,
    count(cause) / count(*) as failure_rate,
    mode(cause) as top_cause
from requests
where
    ($server::varchar is null or $server::varchar in (server, deployment))
    and ($since::timestamptz is null or started_at >= $since::timestamptz)
    and ($until::timestamptz is null or started_at < $until::timestamptz)
    and isfinite(peak_kv_usage_ratio)
group by kv_from_percent
order by kv_from_percent
