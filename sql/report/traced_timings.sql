-- timings: one row per measure, step, server and bin of time. These are the rows from traced requests.
-- Their bins are 0.5% wide, so memory does not grow with the requests, and each stands for its longest time.
create temp table timings as
with timed as (
    select
        step_of(started_at) as step,
        server,
        deployment,
        ttft_s,
        latency_s,
        case when ttft_s between 0 and 1e9 then bin_of(ttft_s) end as ttft_bin,
        case when latency_s between 0 and 1e9 then bin_of(latency_s) end as latency_bin
    from requests
    where
        started_at >= getvariable('previous_since') and started_at < getvariable('until')
        and _is_timed(http_status, symptom, has_client_record or has_span or features_version is not null)
        and _exclusion(started_at, server, deployment, caller, incident_id) is null
)

select
    if(ttft_bin is null, 'latency', 'ttft') as measure,
    step,
    coalesce(deployment, server, 'unknown') as deployment,
    coalesce(server, deployment, 'unknown') as server,
    'requests' as source,
    if(ttft_bin is null, max(latency_s), max(ttft_s)) as low_s,
    low_s as high_s,
    count(*)::double as requests
from timed
group by step, timed.deployment, timed.server, grouping sets (ttft_bin, latency_bin)
having coalesce(ttft_bin, latency_bin) is not null;

-- barely_traced: one row per measure, deployment and period in which traces time under half of the requests.
create temp table barely_traced as
with traced as (
    select measure, deployment, step >= 0 as is_current, sum(requests) as requests from timings group by all
),

served as (
    select
        deployment,
        started_at >= getvariable('since') as is_current,
        sum(ttft_count) as ttft,
        sum(latency_count) as latency
    from noted_signals
    group by all
)

select measure, deployment, is_current
from (select distinct deployment from members)
cross join (values ('ttft'), ('latency')) as measures (measure)
cross join (values (true), (false)) as periods (is_current)
left join traced using (measure, deployment, is_current)
left join served using (deployment, is_current)
where
    (traced.requests is null and (is_current or served.deployment is not null))
    or traced.requests < if(measure = 'ttft', served.ttft, served.latency) / 2;

from barely_traced
