-- Where does the time of a start go?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- If empty: No log shows a start that got ready.
-- The phases are as the engine timed them, on its slowest rank. `other_s` is mostly imports, profiling and warm-up.
with starts as (
    from server_runs
    where
        is_start_seen and ready_at is not null
        and ($server::varchar is null or $server::varchar in (server, deployment))
        and ($since::timestamptz is null or started_at >= $since::timestamptz)
        and ($until::timestamptz is null or started_at < $until::timestamptz)
),

timed as (
    select
        starts.server,
        starts.started_at,
        max(try_cast(regexp_extract(message, '(?:Model loading took .* and|Loading weights took|Load weight end\. elapsed=) ?([\d.]+)', 1) as double)) as weights_s,
        max(try_cast(regexp_extract(message, 'torch\.compile (?:takes|took) ([\d.]+)', 1) as double)) as compile_s,
        max(try_cast(regexp_extract(message, '(?i)(?:Graph capturing finished in|graph end\. (?:Time )?elapsed[:=]) ?([\d.]+)', 1) as double)) as graphs_s
    from starts
    inner join log_events on starts.server = log_events.server and logged_at between started_at and ready_at
    where kind is distinct from 'stats' and kind is distinct from 'access'
    group by all
)

select
    deployment,
    server,
    started_at,
    epoch(ready_at) - epoch(started_at) as total_s,
    weights_s,
    compile_s,
    graphs_s,
    greatest(total_s - coalesce(weights_s, 0) - coalesce(compile_s, 0) - coalesce(graphs_s, 0), 0) as other_s
from starts
left join timed using (server, started_at)
order by started_at, server
