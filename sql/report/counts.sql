-- Temporary tables for one report. The variables and the macro `exclusion` are set beforehand.

-- The report's steps count from 0 at its start. The whole previous period is step -1.
create temp macro step_of(_at) as
greatest(floor((epoch_us(_at) - epoch_us(getvariable('since'))) / getvariable('step_us')), -1)::integer;

create temp macro bin_of(_seconds) as floor(ln(_seconds + 1e-6) * 200)::integer;

-- An aggregate over bins of time, where `_up_to` counts the requests of a bin and of all faster ones.
create temp macro percentile(_share, _low_s, _end_s, _requests, _up_to, _total) as
arg_min(_end_s - (_end_s - _low_s) * (_up_to - _share * _total) / _requests, _up_to) filter (_up_to / _total >= _share);

-- noted_signals: the signals of both periods, less what the notes exclude.
create temp view noted_signals as
from signals
where
    started_at >= getvariable('previous_since') and started_at < getvariable('until')
    and exclusion(started_at, server, deployment, null::varchar, null::varchar) is null;

-- Whether a request's time says something about the server. A quick refusal would flatter it, and a log alone
-- often gives the times of only the aborted requests.
create temp macro is_timed(_http_status, _symptom, _is_traced) as
coalesce(_http_status, 200) < 400 and _symptom is distinct from 'connection_refused' and coalesce(_is_traced, false);

-- Whether a status blames the request, for access lines, which have no cause.
create temp macro is_client_status(_http_status) as
_http_status between 400 and 499 and not list_contains(getvariable('overload_statuses'), _http_status);

-- counts: one row per step, server, input file and outcome. The one pass over both periods' requests.
create temp table counts as
with tallied as (
    select
        step_of(started_at) as step,
        server,
        deployment,
        path,
        cause,
        incident_id,
        exclusion(started_at, server, deployment, caller, incident_id) as exclusion,
        -- A lake that an earlier release wrote has no blame until its next run.
        coalesce(is_callers_fault, cause is not null and is_client_status(http_status), false) as is_callers_fault,
        features_version is not null and is_served is not false as is_examined,
        coalesce(has_client_record, false) and is_served is not false as has_client_record,
        http_status < 400 as is_http_ok,
        is_timed(http_status, symptom, has_client_record or has_span or features_version is not null) as is_timed,
        count(*) as requests,
        sum(completion_tokens) as tokens,
        count(ttft_s) as with_ttft_s,
        count(latency_s) as with_latency_s,
        count(case when ttft_s > getvariable('ttft_limit_s') then 1 end) as over_ttft_s,
        count(case when ttft_s is null and latency_s > getvariable('ttft_limit_s') then 1 end) as long_without_ttft,
        count(case when latency_s > getvariable('latency_limit_s') then 1 end) as over_latency_s
    from requests
    where started_at >= getvariable('previous_since') and started_at < getvariable('until')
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

-- members: one row per server, with its deployment.
create temp table members as
select server, min(deployment) as deployment
from (
    select server, deployment from sources
    union
    select server, deployment from server_runs
    union
    select server, deployment from counts
)
where server is not null and deployment is not null
group by server;

-- period_timeline: the timeline of the report's period, less what the notes exclude.
create temp view period_timeline as
select timeline.*, coalesce(members.deployment, server) as deployment
from timeline
left join members using (server)
where
    started_at >= getvariable('since') and started_at < getvariable('until') and server is not null
    and exclusion(started_at, server, coalesce(members.deployment, server), null::varchar, null::varchar) is null;

-- untraced: one row per server and period in which no client recorded its deployment's requests.
create temp table untraced as
with active as (
    select distinct server, started_at >= getvariable('since') as is_current
    from timeline
    where started_at >= getvariable('previous_since') and started_at < getvariable('until') and http_requests > 0
),

traced as (
    select distinct deployment, step >= 0 as is_current
    from counts
    where has_client_record and (is_examined or is_http_ok is not null)
)

select server, coalesce(members.deployment, server) as deployment, active.is_current
from active
left join members using (server)
anti join traced on coalesce(members.deployment, server) = traced.deployment and active.is_current = traced.is_current;

-- access_counts: one row per step and untraced server, from its access lines.
create temp table access_counts as
select
    step_of(logged_at) as step,
    untraced.server,
    deployment,
    exclusion(logged_at, untraced.server, deployment, null::varchar, null::varchar) as exclusion,
    sum(coalesce(repeats, 1)) as requests,
    sum(if(is_client_status(http_status), coalesce(repeats, 1), 0)) as client_errors,
    sum(if(http_status >= 400 and not is_client_status(http_status), coalesce(repeats, 1), 0)) as http_failures
from log_events
inner join untraced on log_events.server = untraced.server and (logged_at >= getvariable('since')) = is_current
where
    logged_at >= getvariable('previous_since') and logged_at < getvariable('until')
    and is_inference and http_status is not null
group by all;

-- other_files: the files whose data all lies outside the period.
create temp view other_files as
select path
from sources
group by path
having not bool_or(first_at < getvariable('until') and last_at >= getvariable('since'));

-- period_checks: the checks of the period's days and files.
create temp view period_checks as
from checks
anti join other_files using (path)
where day is null or (
    day::date::timestamptz < getvariable('until') and day::date::timestamptz + interval 1 day > getvariable('since')
);
