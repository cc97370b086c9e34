-- When were the queue longest and the KV cache fullest?
-- $server: Only this server.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- $limit = 20: How many to show.
-- If empty: No reading of the queue or the cache is there. It takes the engine's metrics, or a log with stats lines.
select
    server,
    date_trunc('minute', started_at) as minute,
    max(waiting) as peak_waiting,
    max(running) as peak_running,
    max(kv_usage_ratio) as peak_kv_usage_ratio,
    sum(preemptions) as preemptions,
    sum(failed_requests) as failed_requests
from timeline
where
    ($server::varchar is null or server = $server::varchar)
    and ($since::timestamptz is null or started_at >= $since::timestamptz)
    and ($until::timestamptz is null or started_at < $until::timestamptz)
group by server, minute
having peak_waiting is not null or peak_kv_usage_ratio is not null
order by peak_waiting desc, peak_kv_usage_ratio desc, minute, server
limit $limit::integer
