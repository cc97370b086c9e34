-- Where traces are too few, the servers' histograms take their place in `timings`: a bucket is a bin.
-- Each slice of time keeps only its first and last sample, so a restart loses at most a slice's requests.
create temp table histogram_timings as
with edges as (
    select
        if(meaning = 'time_to_first_token_seconds_bucket', 'ttft', 'latency') as measure,
        deployment,
        server,
        labels,
        step_of(sampled_at) as step,
        if(step >= 0, 0, epoch(sampled_at) // 600) as earlier_slice,
        arg_min(value, sampled_at) as first_value,
        arg_max(value, sampled_at) as last_value,
        bool_or(_exclusion(sampled_at, server, deployment, null::varchar, null::varchar) is not null) as is_excluded
    from metric_samples
    inner join members using (server)
    where
        meaning in ('time_to_first_token_seconds_bucket', 'e2e_request_latency_seconds_bucket')
        and sampled_at >= getvariable('previous_since') and sampled_at < getvariable('until')
        and isfinite(value) and deployment in (select deployment from barely_traced)
    group by all
),

increases as (
    select
        measure,
        step,
        deployment,
        server,
        try_cast(labels ->> 'le' as double) as high_s,
        counter_delta(last_value, first_value) + coalesce(counter_delta(first_value, lag(last_value) over series), 0)
            as increase
    from edges
    window series as (partition by measure, server, labels order by step, earlier_slice)
    qualify not is_excluded
),

cumulative as (
    select measure, step, deployment, server, high_s, sum(increase) as requests
    from increases
    where high_s is not null and (measure, deployment, step >= 0) in (select measure, deployment, is_current from barely_traced)
    group by all
),

buckets as (
    select
        measure,
        step,
        deployment,
        server,
        'histograms' as source,
        lag(high_s, 1, 0) over by_bound as low_s,
        high_s,
        requests - coalesce(max(requests) over (by_bound rows between unbounded preceding and 1 preceding), 0)
            as bucket_requests
    from cumulative
    window by_bound as (partition by measure, step, server order by high_s)
)

from buckets
where bucket_requests > 0;

delete from timings
where (measure, deployment, step >= 0) in (select measure, deployment, step >= 0 from histogram_timings);

insert into timings from histogram_timings;

select distinct measure, deployment, step >= 0 as is_current from histogram_timings
