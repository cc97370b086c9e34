-- Temporary tables for one report. The variables are set beforehand, and sql/reliability.sql has the macros.

create temp macro step_of(_at) as _step_of(_at, getvariable('since'));

create temp macro bin_of(_seconds) as floor(ln(_seconds + 1e-6) * 200)::integer;

-- An aggregate over bins of time, where `_up_to` counts the requests of a bin and of all faster ones.
create temp macro percentile(_share, _low_s, _end_s, _requests, _up_to, _total) as
arg_min(_end_s - (_end_s - _low_s) * (_up_to - _share * _total) / _requests, _up_to) filter (_up_to / _total >= _share);

-- noted_signals: the signals of both periods, less what the notes exclude.
create temp view noted_signals as
from signals
where
    started_at >= getvariable('previous_since') and started_at < getvariable('until')
    and _exclusion(started_at, server, deployment, null::varchar, null::varchar) is null;

create temp table counts as
from _counts(getvariable('previous_since'), getvariable('since'), getvariable('until'));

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
    and _exclusion(started_at, server, coalesce(members.deployment, server), null::varchar, null::varchar) is null;

create temp table untraced as
from _untraced('counts', getvariable('previous_since'), getvariable('since'), getvariable('until'));

create temp table access_counts as
from _access_counts('untraced', getvariable('previous_since'), getvariable('since'), getvariable('until'));

create temp table traffic as from _traffic('counts', 'untraced', 'access_counts');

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
