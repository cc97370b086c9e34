-- The success rates and the error budget, for the report and for users' queries. `_exclusion` comes from the notes.
-- A period runs from `_since` to `_until`, and the one before it from `_from`. The report sets the variables.

-- Steps count from 0 at the period's start. The whole period before is step -1.
create macro _step_of(_at, _since) as
if(_at < _since, -1, coalesce(floor((epoch_us(_at) - epoch_us(_since)) / getvariable('step_us')::bigint), 0))::integer;

create macro _limit_s(_measure, _deployment) as
coalesce(
    (getvariable(_measure || '_limits_s')::map(varchar, double))[_deployment],
    getvariable(_measure || '_limit_s')::double,
    'infinity'
);

-- One row per server, with its deployment.
create macro _deployments() as table
select server, min(deployment) as deployment
from (select server, deployment from sources union select server, deployment from server_runs)
where server is not null and deployment is not null
group by server;

-- Whether a request's time says something about the server. A quick refusal would flatter it, and a log alone
-- often gives the times of only the aborted requests.
create macro _is_timed(_http_status, _symptom, _is_traced) as
coalesce(_http_status, 200) < 400 and _symptom is distinct from 'connection_refused' and coalesce(_is_traced, false);

-- Whether a status blames the request, for access lines, which have no cause.
create macro _is_client_status(_http_status) as
_http_status between 400 and 499 and _http_status not in (408, 429, 499);

-- One row per step, server, input file and outcome. The one pass over the requests.
create macro _counts(_from, _since, _until) as table
with tallied as materialized (
    select
        _step_of(started_at, _since) as step,
        server,
        deployment,
        path,
        cause,
        incident_id,
        _exclusion(started_at, server, deployment, caller, incident_id) as exclusion,
        -- A lake that an earlier release wrote has no blame until its next run.
        coalesce(is_callers_fault, cause is not null and _is_client_status(http_status), false) as is_callers_fault,
        features_version is not null and is_served is not false as is_examined,
        coalesce(has_client_record, false) and is_served is not false as has_client_record,
        http_status < 400 as is_http_ok,
        _is_timed(http_status, symptom, has_client_record or has_span or features_version is not null) as is_timed,
        count(*) as requests,
        sum(completion_tokens) as tokens,
        count(ttft_s) as with_ttft_s,
        count(latency_s) as with_latency_s,
        count(case when ttft_s > _limit_s('ttft', deployment) then 1 end) as over_ttft_s,
        count(case when ttft_s is null and latency_s > _limit_s('ttft', deployment) then 1 end) as long_without_ttft,
        count(case when latency_s > _limit_s('latency', deployment) then 1 end) as over_latency_s
    from requests
    where started_at >= _from and started_at < _until
        and (is_served is not false or cause is not null)
    group by all
)

select
    * replace (
        coalesce(server, deployment, 'unknown') as server,
        coalesce(deployment, server, 'unknown') as deployment
    ),
    -- A trace that keeps statuses and no answers shows failures but no successes, so it cannot give a rate.
    bool_or(cause is null and has_client_record) over by_file and not bool_or(is_examined) over by_file
        as is_status_only
from tallied
window by_file as (partition by path);

-- One row per server and period in which no client recorded its deployment's requests.
create macro _untraced(_counted, _from, _since, _until) as table
with active as (
    select distinct server, started_at >= _since as is_current
    from timeline
    where started_at >= _from and started_at < _until and http_requests > 0
),

traced as (
    select distinct deployment, step >= 0 as is_current
    from query_table(_counted)
    where has_client_record and (is_examined or is_http_ok is not null)
)

select server, coalesce(members.deployment, server) as deployment, active.is_current
from active
left join _deployments() as members using (server)
anti join traced on coalesce(members.deployment, server) = traced.deployment and active.is_current = traced.is_current;

-- One row per step and untraced server, from its access lines.
create macro _access_counts(_servers, _from, _since, _until) as table
select
    _step_of(logged_at, _since) as step,
    untraced.server,
    deployment,
    _exclusion(logged_at, untraced.server, deployment, null::varchar, null::varchar) as exclusion,
    sum(coalesce(repeats, 1)) as requests,
    sum(if(_is_client_status(http_status), coalesce(repeats, 1), 0)) as client_errors,
    sum(if(http_status >= 400 and not _is_client_status(http_status), coalesce(repeats, 1), 0)) as http_failures
from log_events
inner join query_table(_servers) as untraced on log_events.server = untraced.server and (logged_at >= _since) = is_current
where
    logged_at >= _from and logged_at < _until
    and is_inference and http_status is not null
group by all;

-- One row per step and server, with the counts behind the success rates and the objectives.
create macro _traffic(_counted, _servers, _logged) as table
with classified as (
    select
        *,
        is_callers_fault as is_client_error,
        cause is not null and not is_client_error as is_failure,
        not is_client_error and (is_examined or (is_failure and has_client_record and not is_status_only)) as is_judged,
        -- An answer that was saved without its status still arrived.
        coalesce(is_http_ok, is_examined) as has_arrived,
        not is_client_error and (is_http_ok is not null or is_examined or (is_failure and has_client_record))
            as has_http_outcome,
        is_timed and not is_client_error as has_time_objective,
        -- Whoever gave up without a first token has waited for one at least that long.
        if(is_failure and has_client_record and not is_examined and not is_status_only, long_without_ttft, 0) as starved,
        (deployment, step >= 0) in (select deployment, is_current from query_table(_servers)) as is_counted_by_access_log
    from query_table(_counted)
    where exclusion is null
),

from_requests as (
    select
        step,
        server,
        deployment,
        if(is_counted_by_access_log, 0, requests) as requests,
        if(is_client_error and not is_counted_by_access_log, classified.requests, 0) as client_errors,
        if(is_failure, classified.requests, 0) as known_failures,
        if(is_judged, classified.requests, 0) as judged,
        if(is_judged and is_failure, classified.requests, 0) as failed,
        if(is_judged and is_failure and has_arrived, classified.requests, 0) as hidden_failures,
        if(has_http_outcome and not is_counted_by_access_log, classified.requests, 0) as http_requests,
        if(has_http_outcome and not is_counted_by_access_log and not has_arrived, classified.requests, 0)
            as http_failures,
        if(has_time_objective, with_ttft_s + starved, 0) as with_ttft_s,
        if(has_time_objective, over_ttft_s + starved, 0) as over_ttft_s,
        if(has_time_objective, with_latency_s, 0) as with_latency_s,
        if(has_time_objective, over_latency_s, 0) as over_latency_s
    from classified
),

combined as (
    from from_requests
    union all by name
    select step, server, deployment, requests, client_errors, requests - client_errors as http_requests, http_failures
    from query_table(_logged)
    where exclusion is null
)

select step, server, deployment, coalesce(sum(columns(* exclude (step, server, deployment))), 0)
from combined
group by step, server, deployment;

-- One row per stretch in which a server was down and no other replica of its deployment was up.
create macro _outages(_since, _until) as table
with stops as materialized (from _stops() where down_since < least(down_until, _until) and down_until > _since),

serving as materialized (
    select deployment, up_at, down_at, max(down_at) over (partition by deployment order by up_at) as served_until
    from _serving_runs()
    where up_at < down_at and deployment in (select deployment from stops)
),

edges as (
    select distinct deployment, least(greatest(edge, _since), _until) as since
    from (
        select deployment, unnest([down_since, down_until] || _exclusion_edges()) as edge from stops
        union all
        select deployment, unnest([up_at, down_at]) from serving
    )
),

unserved as (
    select pieces.*
    from (select *, lead(since) over (partition by deployment order by since) as until from edges) as pieces
    asof left join serving on pieces.deployment = serving.deployment and pieces.since >= serving.up_at
    where until is not null and not coalesce(served_until > since, false)
),

down as (
    select *, since is distinct from lag(until) over (partition by deployment order by since) as is_first
    from unserved
    semi join stops
        on unserved.deployment = stops.deployment and since >= down_since and since < down_until
        and _exclusion(since, stops.server, stops.deployment, null::varchar, null::varchar) is null
)

select deployment, min(since) as since, max(until) as until
from (select *, sum(is_first::integer) over (partition by deployment order by since) as number from down)
group by deployment, number;

-- One row per deployment, with what its error budget rests on. `_tally` names the period's rows of `_traffic`.
create macro _budget(_tally, _since, _until) as table
with outages as materialized (from _outages(_since, _until)),

summed as (
    select deployment, sum(columns(* exclude (step, server, deployment)))::bigint from query_table(_tally) group by deployment
),

-- Without answers, only errors show, so the failures are a lower bound.
counted as materialized (
    select
        *,
        if(judged > 0, failed, greatest(http_failures, known_failures)) as bad,
        if(judged > 0, judged, greatest(bad, requests - client_errors)) as total
    from summed
),

recorded as (
    select outages.deployment, outages.since, count(*) as recorded
    from requests
    inner join outages
        on coalesce(requests.deployment, requests.server) = outages.deployment
        and requests.started_at >= outages.since and requests.started_at < outages.until
    where requests.started_at >= _since and requests.started_at < _until and cause is not null and has_client_record
    group by all
),

extents as (
    select coalesce(deployment, server) as deployment, min(first_at) as first_at, max(last_at) as last_at
    from (
        select server, min(started_at) as first_at, max(started_at) + interval 10 seconds as last_at
        from timeline
        where started_at >= _since and started_at < _until and exists (from outages)
        group by server
    )
    left join _deployments() using (server)
    group by all
),

-- Where the traces hold under half the usual requests for an outage, the rest were turned away without a record.
expected as (
    select
        deployment,
        epoch(until) - epoch(since) as outage_s,
        coalesce(recorded, 0) as seen,
        epoch(greatest(last_at, max(until) over own)) - epoch(least(first_at, min(since) over own))
            - sum(outage_s) over own as serving_s,
        if(serving_s > 0, greatest(coalesce(total, 0) - sum(seen) over own, 0) / serving_s * outage_s, 0) as usual
    from outages
    left join recorded using (deployment, since)
    left join extents using (deployment)
    left join counted using (deployment)
    window own as (partition by deployment)
),

downtime as (
    select deployment, sum(outage_s) as outage_s, round(sum(if(seen < usual / 2, usual - seen, 0)))::bigint as missed
    from expected
    group by deployment
)

select
    deployment,
    coalesce(requests, 0) as requests,
    coalesce(client_errors, 0) as client_errors,
    coalesce(judged, 0) as judged_requests,
    coalesce(failed, 0) as failed_requests,
    1 - failed / nullif(judged, 0) as success_rate,
    coalesce(outage_s, 0) as outage_s,
    coalesce(missed, 0) as missed_requests,
    coalesce(bad, 0) + missed_requests as spending_requests,
    coalesce(total, 0) + missed_requests as counted_requests
from counted
full join downtime using (deployment);

-- Each deployment's success rate, downtime and error budget, as the report has them.
-- Over a short time, `budget_spent` is the burn rate.
create macro error_budget(since_at, until_at, objective := 0.99) as table
with own_counts as materialized (from _counts(since_at::timestamptz, since_at::timestamptz, until_at::timestamptz)),

own_untraced as materialized (
    from _untraced('own_counts', since_at::timestamptz, since_at::timestamptz, until_at::timestamptz)
),

own_access as (
    from _access_counts('own_untraced', since_at::timestamptz, since_at::timestamptz, until_at::timestamptz)
),

own_traffic as (from _traffic('own_counts', 'own_untraced', 'own_access'))

select *, round(spending_requests / nullif(counted_requests, 0) / (1 - objective), 9) as budget_spent
from _budget('own_traffic', since_at::timestamptz, until_at::timestamptz)
order by deployment;
