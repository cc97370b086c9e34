-- Which failures came back as HTTP 200, where dashboards miss them?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- If empty: No failure came back as HTTP 200. Only a trace with the answers can show one.
select
    cause,
    symptom,
    count(*) as requests,
    sum(completion_tokens) as tokens_lost,
    arg_max(request_id, started_at) as latest_request_id
from requests
where
    ($server::varchar is null or $server::varchar in (server, deployment))
    and ($since::timestamptz is null or started_at >= $since::timestamptz)
    and ($until::timestamptz is null or started_at < $until::timestamptz)
    and http_status = 200 and cause is not null
group by cause, symptom
order by requests desc, cause, symptom
