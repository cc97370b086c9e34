-- When did each server stop, why, and how long until it served again?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- If empty: No server is seen to stop. It takes the server's log, or metrics with process_start_time_seconds.
select
    server,
    stopped_at,
    end_reason,
    version,
    back_at,
    if(back_at is null, null, greatest(epoch(down_until - down_since), 0)) as down_s
from _stops()
where
    ($server::varchar is null or $server::varchar in (server, deployment))
    and ($since::timestamptz is null or stopped_at >= $since::timestamptz)
    and ($until::timestamptz is null or stopped_at < $until::timestamptz)
order by stopped_at, server
