-- Macros for Prometheus metrics, defined on every connection. `llmortem sql --macros` shows each one's first line.
-- Those that start with an underscore are steps of the others.

-- How far a counter rose since the sample before. After a reset, that is its new value.
create macro counter_delta(value, previous) as
case when value < previous then value else value - previous end;

-- How far Prometheus extends a series towards an edge of the window: all the way, if another sample was about due.
create macro _reach(distance_s, spacing_s) as
if(distance_s < spacing_s * 1.1, distance_s, spacing_s / 2);

create macro _extrapolated(rise, first_value, sampled_s, spacing_s, before_s, after_s) as
rise / sampled_s * (
    sampled_s
    -- A counter is never extended back below zero.
    + least(_reach(before_s, spacing_s), if(rise > 0 and first_value >= 0, sampled_s * first_value / rise, null))
    + _reach(after_s, spacing_s)
);

-- PromQL's increase() and rate() for each series and window: server, labels, ended_at, increase, per_s.
-- `metric` is a name or a meaning. Windows end at multiples of `step`, exclude their start, and need two samples.
create macro counter_rate(metric, step) as table
with windowed as (
    select
        server,
        name,
        labels,
        sampled_at,
        value,
        epoch(step::interval) as window_s,
        time_bucket(step::interval, sampled_at - interval 1 microsecond, to_timestamp(0)) + step::interval as ended_at
    from metric_samples
    where metric in (name, meaning) and not isnan(value)
),

deltas as (
    select
        *,
        counter_delta(value, lag(value) over (partition by server, name, labels, ended_at order by sampled_at)) as delta
    from windowed
)

select
    server,
    labels,
    ended_at,
    _extrapolated(
        sum(delta),
        arg_min(value, sampled_at),
        epoch(max(sampled_at) - min(sampled_at)),
        epoch(max(sampled_at) - min(sampled_at)) / (count(*) - 1),
        window_s - epoch(ended_at - min(sampled_at)),
        epoch(ended_at - max(sampled_at))
    ) as increase,
    increase / window_s as per_s
from deltas
group by server, name, labels, ended_at, window_s
having max(sampled_at) > min(sampled_at);

-- Each sample of a counter with its exact rise since the one before: server, labels, sampled_at, increase.
-- Nothing is extrapolated, so sums are whole counts. A series' first sample has a null increase.
create macro counter_increases(metric) as table
select
    server,
    labels,
    sampled_at,
    counter_delta(value, lag(value) over (partition by server, name, labels order by sampled_at)) as increase
from metric_samples
where metric in (name, meaning) and not isnan(value);

create macro _interpolated(rank, bounds, counts, hit) as
case
    when hit = len(bounds) then bounds[-2]
    when hit = 1 and bounds[1] <= 0 then bounds[1]
    when hit = 1 then bounds[1] * rank / counts[1]
    else bounds[hit - 1] + (bounds[hit] - bounds[hit - 1]) * (rank - counts[hit - 1]) / (counts[hit] - counts[hit - 1])
end;

create macro _quantile_of_counts(q, bounds, counts) as
case
    when q < 0 then '-inf'::double
    when q > 1 then 'inf'::double
    when len(bounds) >= 2 and bounds[-1] = 'inf'::double and counts[-1] > 0
        then _interpolated(q * counts[-1], bounds, counts, len([n for n in counts if n < q * counts[-1]]) + 1)
end;

-- Counts that fall from one bucket to the next are raised, as Prometheus raises them.
create macro _never_falling(counts) as
[list_max(counts[1:place]) for place in range(1, len(counts) + 1)];

create macro _quantile_of_buckets(q, bounds, buckets) as
[
    _quantile_of_counts(q, bounds, counts)
    for counts in [_never_falling([list_sum([b.n for b in buckets if b.le = bound]) for bound in bounds])]
][1];

-- PromQL's histogram_quantile(), as an aggregate over rows of cumulative buckets. Null without observations.
-- Rows with the same bound are added up.
create macro histogram_quantile(q, le, observations) as
_quantile_of_buckets(
    q::double,
    list_sort(list_distinct(list(le::double))),
    list({'le': le::double, 'n': coalesce(observations::double, 0)})
);

-- A histogram's quantile for each server and window: server, ended_at, value.
-- In PromQL: histogram_quantile(q, sum by (instance, le) (rate(metric_bucket[step]))).
create macro metric_quantile(metric, q, step) as table
select server, ended_at, histogram_quantile(q, labels ->> 'le', per_s) as value
from counter_rate(metric || '_bucket', step)
group by server, ended_at;

-- One row per server run, with when it served. A server known only from its metrics counts as one run.
create macro _serving_runs() as table
with heard as (
    select server, deployment, kind, first_at, last_at from sources where clock_basis is distinct from 'file_date'
),

runs as (
    select
        server,
        coalesce(deployment, server) as deployment,
        started_at,
        coalesce(ready_at, case when not is_start_seen and end_reason is distinct from 'startup_failure' then started_at end)
            as up_at,
        -- A quiet log is no stop: a run without an end serves for as long as anything is heard from its server.
        case
            when end_reason is null
                then greatest(started_at, last_seen_at, (select max(last_at) from heard where heard.server = run.server))
            when end_reason = 'unknown' then coalesce(last_seen_at, ended_at, started_at)
            else coalesce(ended_at, last_seen_at, started_at)
        end as down_at,
        ready_at,
        end_reason,
        version,
        model,
        args
    from server_runs as run
    union all by name
    select server, min(deployment) as deployment, min(first_at) as started_at, min(first_at) as up_at, max(last_at) as down_at
    from heard
    anti join server_runs using (server)
    where kind = 'samples'
    group by server
)

select
    *,
    row_number() over (partition by server order by started_at) = 1 as is_first,
    greatest(down_at, (select max(last_at) from heard where heard.server in (runs.server, runs.deployment)))
        as last_heard_at
from runs
where started_at is not null;

-- One row per end of a run. Its server was down from `down_since` to `down_until`: until the next run served or, if
-- that never did, until its own downtime takes over.
create macro _stops() as table
with runs as materialized (from _serving_runs()),

ends as (
    select
        *,
        end_reason in ('crash', 'startup_failure') as has_failed,
        if(is_first and up_at is null, started_at, down_at) as lost_at,
        lead({'started_at': started_at, 'until': coalesce(up_at, down_at)}) over by_server as restart,
        min(up_at) over (by_server rows between 1 following and unbounded following) as restarted_up_at
    from runs
    window by_server as (partition by server order by started_at)
    qualify end_reason is not null
),

-- A replaced pod comes back under a new name. In a rolling update, that one is ready before the old one stops.
replacements as (
    select
        ends.server,
        ends.started_at,
        arg_min({'started_at': pod.started_at, 'until': coalesce(pod.up_at, pod.started_at)}, pod.started_at)
            filter (pod.started_at >= ends.down_at) as replacement,
        min(pod.up_at) filter (pod.started_at >= ends.down_at) as replacement_up_at,
        bool_or(not has_failed and pod.up_at between ends.down_at - interval 10 minutes and ends.down_at)
            as was_relieved
    from ends
    inner join runs as pod on ends.deployment = pod.deployment and pod.started_at > ends.started_at
    where ends.restart is null and pod.is_first
    group by ends.server, ends.started_at
),

followed as (
    select *, if(was_relieved, null, coalesce(restart, replacement)) as successor
    from ends
    left join replacements using (server, started_at)
)

select
    server,
    deployment,
    down_at as stopped_at,
    end_reason,
    version,
    if(was_relieved, down_at, coalesce(restarted_up_at, replacement_up_at)) as back_at,
    -- A server that stayed off for over an hour after an orderly stop was not meant to be serving.
    if(
        not has_failed and (end_reason = 'unknown' or successor.started_at - lost_at > interval 1 hour),
        coalesce(successor.started_at, lost_at),
        lost_at
    ) as down_since,
    coalesce(successor.until, if(has_failed, last_heard_at, lost_at)) as down_until
from followed;

-- Every server. A null server stands for a deployment's requests whose replica is unknown.
create macro _members() as table
select deployment, server from sources where deployment is not null
union
select deployment, server from signals
union
select deployment, server from server_runs
union
select deployment, server from requests;

-- The figures of each `label` of `stretches`, a table of label, deployment, server, since and until. They come from
-- traces where there are any, else from metrics, else from a log's gauges.
create macro _figures_of(stretches) as table
with stretch as materialized (from query_table(stretches)),

traced as (
    select
        label,
        count(*) as requests,
        count(cause) as failed,
        quantile_disc(ttft_s, 0.5) filter (cause is null) as ttft_p50_s,
        quantile_disc(ttft_s, 0.95) filter (cause is null) as ttft_p95_s,
        quantile_disc(latency_s, 0.5) filter (cause is null) as latency_p50_s,
        quantile_disc(latency_s, 0.95) filter (cause is null) as latency_p95_s,
        quantile_disc(latency_s, 0.95) as latency_with_failures_p95_s,
        -- A log alone names only some requests, mostly the failed ones.
        bool_or(has_client_record or has_span) or count(latency_s) filter (cause is null) > 0 as is_complete
    from stretch
    inner join requests
        on stretch.deployment is not distinct from requests.deployment and stretch.server is not distinct from requests.server
        and started_at >= since and started_at < until
    group by label
),

rises as (
    select
        server,
        sampled_at,
        meaning,
        labels,
        counter_delta(value, lag(value) over (partition by server, name, labels order by sampled_at)) as rise
    from metric_samples
    where
        meaning in ('time_to_first_token_seconds_bucket', 'e2e_request_latency_seconds_bucket', 'request_success_total')
        and not isnan(value)
        and sampled_at between (select min(since) from stretch) - interval 1 hour and (select max(until) from stretch)
),

series as (
    select label, meaning, labels ->> 'le' as le, labels ->> 'finished_reason' as reason, sum(rise) as rise
    from stretch
    inner join rises on stretch.server = rises.server and sampled_at >= since and sampled_at < until
    group by all
),

quantiles as (
    select label, meaning, histogram_quantile(0.5, le, rise) as p50_s, histogram_quantile(0.95, le, rise) as p95_s
    from series
    where le is not null
    group by label, meaning
),

aborted as (
    select label, coalesce(sum(rise) filter (reason in ('abort', 'error')), 0)::bigint as failed
    from series
    where reason is not null
    group by label
),

refused as (
    select label, sum(http_errors)::bigint as failed
    from stretch
    inner join timeline on stretch.server = timeline.server and started_at >= since and started_at < until
    where http_requests > 0
    group by label
),

summed as (
    select
        label,
        round(sum(requests))::bigint as requests,
        latency_mean_s(signals) as latency_mean_s,
        time_per_token_s(signals) as time_per_token_s,
        avg(running) as running,
        avg(waiting) as waiting
    from stretch
    inner join signals
        on stretch.deployment = signals.deployment and stretch.server is not distinct from signals.server
        and started_at >= since and started_at < until
    group by label
)

select
    label,
    if(is_complete, traced.requests, summed.requests + coalesce(refused.failed, 0)) as requests,
    if(is_complete, traced.requests - traced.failed, summed.requests - coalesce(aborted.failed, 0)) as succeeded,
    if(is_complete, traced.failed, list_sum([refused.failed, aborted.failed])::bigint) as failed,
    coalesce(ttft_p50_s, ttft.p50_s) as ttft_p50_s,
    coalesce(ttft_p95_s, ttft.p95_s) as ttft_p95_s,
    coalesce(latency_p50_s, latency.p50_s) as latency_p50_s,
    coalesce(latency_p95_s, latency.p95_s) as latency_p95_s,
    coalesce(if(is_complete, latency_with_failures_p95_s, null), latency.p95_s) as latency_with_failures_p95_s,
    latency_mean_s,
    time_per_token_s,
    running,
    waiting
from (select distinct label from stretch)
left join traced using (label)
left join summed using (label)
left join aborted using (label)
left join refused using (label)
left join (from quantiles where meaning like 'time%') as ttft using (label)
left join (from quantiles where meaning like 'e2e%') as latency using (label);

-- One row per deployment and hour: replica_hours, gpu_hours, idle_replica_hours, tokens, peak_load, unneeded_replica_hours.
-- A replica counts from its start, and is idle in each minute without a generated token. `gpus` replaces the GPUs per
-- replica of its launch settings. Load is generated tokens a second, plus `prompt_weight` for each computed prompt token,
-- in the hour's busiest five minutes. `llmortem plan --format json` gives that weight, and the `replica_load` that one takes.
create macro replica_hours(since, until, prompt_weight := 0, replica_load := null, gpus := null) as table
with runs as (
    select
        deployment,
        greatest(started_at, since::timestamptz) as from_at,
        least(down_at, until::timestamptz) as to_at,
        coalesce(gpus, if(args is null or args = '{}', null, list_product([
            coalesce(try_cast(coalesce(args ->> names[1], args ->> names[2]) as double), 1)
            for names in [['tensor_parallel_size', 'tp_size'], ['pipeline_parallel_size', 'pp_size'], ['data_parallel_size', 'dp_size']]
        ]))) as run_gpus
    from _serving_runs()
    where from_at < to_at
),

held as (
    select
        deployment,
        hour_at,
        sum(hours) as replica_hours,
        if(count(run_gpus) = count(*), sum(hours * run_gpus), null) as gpu_hours,
        sum(hours) * 3600 / epoch(max(least(to_at, hour_at + interval 1 hour)) - min(greatest(from_at, hour_at))) as replicas
    from (
        select *, epoch(least(to_at, hour_at + interval 1 hour) - greatest(from_at, hour_at)) / 3600 as hours
        from (select *, unnest(range(time_bucket(interval 1 hour, from_at), to_at, interval 1 hour)) as hour_at from runs)
    )
    group by deployment, hour_at
),

windows as (
    select
        deployment,
        time_bucket(interval 5 minutes, started_at) as window_at,
        count(distinct (server, date_trunc('minute', started_at))) filter (output_tokens > 0) as busy_minutes,
        sum(coalesce(prompt_tokens, computed_tokens)) as prompt_tokens,
        sum(output_tokens) as output_tokens,
        sum(coalesce(computed_tokens, prompt_tokens * (1 - coalesce(reported_hit_ratio, 0)), 0)) as computed_tokens
    from signals
    where started_at >= since::timestamptz and started_at < until::timestamptz
    group by deployment, window_at
),

used as (
    select
        deployment,
        time_bucket(interval 1 hour, window_at) as hour_at,
        sum(busy_minutes) / 60 as busy_hours,
        sum(prompt_tokens) as prompt_tokens,
        sum(output_tokens) as output_tokens,
        max(output_tokens + prompt_weight * computed_tokens) / 300 as peak_load
    from windows
    group by deployment, hour_at
)

select
    deployment,
    hour_at,
    replica_hours,
    gpu_hours,
    greatest(replica_hours - coalesce(busy_hours, 0), 0) as idle_replica_hours,
    prompt_tokens,
    output_tokens,
    peak_load,
    if(replica_load > 0, greatest(ceil(coalesce(peak_load, 0) / replica_load), 1)::bigint, null) as needed_replicas,
    if(replica_load > 0, replica_hours * greatest(1 - needed_replicas / replicas, 0), null) as unneeded_replica_hours
from held
left join used using (deployment, hour_at);

-- One row per deployment: gpu_hours, cost, cost_per_million_tokens (prompt and output), cost_per_million_output_tokens.
create macro token_costs(since, until, gpu_hour_price, gpus := null) as table
select
    deployment,
    if(count(held_gpu_hours) = count(*), sum(held_gpu_hours), null) as gpu_hours,
    gpu_hours * gpu_hour_price as cost,
    cost * 1e6 / nullif(coalesce(sum(prompt_tokens), 0) + sum(output_tokens), 0) as cost_per_million_tokens,
    cost * 1e6 / nullif(sum(output_tokens), 0) as cost_per_million_output_tokens
from (select * rename (gpu_hours as held_gpu_hours) from replica_hours(since, until, gpus := gpus))
group by deployment;

-- One row per deployment and caller: load_ratio, its share of the recorded requests' load, and that share of the cost.
create macro caller_costs(since, until, gpu_hour_price, prompt_weight, gpus := null) as table
with loads as (
    select
        deployment,
        caller,
        sum(completion_tokens + prompt_weight * (coalesce(prompt_tokens, 0) - coalesce(cached_tokens, 0))) as caller_load
    from requests
    where started_at >= since::timestamptz and started_at < until::timestamptz and completion_tokens > 0
    group by deployment, caller
)

select deployment, caller, caller_load / sum(caller_load) over (partition by deployment) as load_ratio, cost * load_ratio as caller_cost
from loads
inner join token_costs(since, until, gpu_hour_price, gpus := gpus) using (deployment);
