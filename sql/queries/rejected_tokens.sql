-- Which tokens does the grammar reject? Token 0 points to NaN logits.
-- $server: Only this server.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- If empty: No log shows a rejected token.
select
    server,
    token_id,
    sum(coalesce(repeats, 1)) as rejections,
    count(distinct request_id) as requests,
    min(logged_at) as first_at,
    max(logged_at) as last_at
from log_events
where
    ($server::varchar is null or server = $server::varchar)
    and ($since::timestamptz is null or logged_at >= $since::timestamptz)
    and ($until::timestamptz is null or logged_at < $until::timestamptz)
    and kind = 'fsm_failure'
group by server, token_id
order by rejections desc, server, token_id
