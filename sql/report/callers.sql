-- callers: one row for each of the $most callers that used the most tokens in the period.
with tallied as materialized (
    select
        caller,
        started_at >= getvariable('since') as is_current,
        count(*) as requests,
        sum(coalesce(prompt_tokens, 0) + coalesce(completion_tokens, 0)) as tokens,
        count(cause) as failed_requests,
        quantile_disc(latency_s, [0.5, 0.95]) filter (caller is not null and _is_timed(http_status, symptom, true))
            as latencies
    from requests
    where
        started_at >= getvariable('previous_since') and started_at < getvariable('until')
        and _exclusion(started_at, server, deployment, caller, incident_id) is null
    group by all
),

shares as (
    select
        *,
        requests / sum(requests) over period as request_share,
        tokens / nullif(sum(tokens) over period, 0) as token_share
    from tallied
    window period as (partition by is_current)
)

select
    now.caller,
    now.requests,
    now.request_share,
    if((select count(caller) from shares where not is_current) > 0, coalesce(earlier.request_share, 0), null)
        as previous_request_share,
    now.token_share,
    now.failed_requests,
    now.latencies[1] as latency_p50_s,
    now.latencies[2] as latency_p95_s
from shares as now
left join shares as earlier on now.caller = earlier.caller and not earlier.is_current
where now.is_current and now.caller is not null
order by now.tokens desc, now.requests desc, now.caller
limit $most
