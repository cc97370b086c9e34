-- How much of the prompts does the prefix cache serve?
-- $server: Only this server.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- $minutes = 60: The length of a window.
-- If empty: The lake has no hit rates. It takes the engine's metrics, or a log with stats lines.
select
    server,
    time_bucket(to_minutes($minutes::integer), signals.started_at) as started_at,
    sum(prefix_queries) as queried,
    prefix_hit_ratio(signals) as hit_rate
from signals
where
    coalesce(prefix_queries, reported_hit_ratio) is not null
    and ($server::varchar is null or server = $server::varchar)
    and ($since::timestamptz is null or signals.started_at >= $since::timestamptz)
    and ($until::timestamptz is null or signals.started_at < $until::timestamptz)
group by all
order by server, started_at
