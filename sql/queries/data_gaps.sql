-- When did a server send no data at all?
-- $server: Only this server.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- $minutes = 5: The shortest gap to show.
-- If empty: No server was silent for that long.
with silences as (
    select
        server,
        started_at + interval 10 seconds as since,
        lead(started_at) over (partition by server order by started_at) as until
    from timeline
)

select server, since, until, epoch(until - since) as gap_s
from silences
where
    ($server::varchar is null or server = $server::varchar)
    and ($since::timestamptz is null or since >= $since::timestamptz)
    and ($until::timestamptz is null or since < $until::timestamptz)
    and until - since >= to_minutes($minutes::integer)
order by gap_s desc, server, since
