-- Which errors and warnings fill the logs?
-- $server: Only this server.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- $limit = 20: How many to show.
-- If empty: No log holds a warning or an error.
with lines as (
    -- A traceback's last line names the exception.
    select *, regexp_extract(rtrim(message, chr(10) || ' '), '[^\n]*$') as last_line
    from log_events
    where
        ($server::varchar is null or server = $server::varchar)
        and ($since::timestamptz is null or logged_at >= $since::timestamptz)
        and ($until::timestamptz is null or logged_at < $until::timestamptz)
        and level in ('WARNING', 'ERROR', 'CRITICAL')
)

select
    level,
    sum(coalesce(repeats, 1)) as records,
    count(distinct server) as servers,
    max(logged_at) as last_at,
    left(regexp_replace(last_line, '[0-9a-f]{8}[0-9a-f-]{8,}|\b0x[0-9a-f]+|\d+(\.\d+)?', 'N', 'g'), 160) as pattern
from lines
group by level, pattern
order by records desc, pattern
limit $limit::integer
