-- engine_histograms: what the buckets of each server's histograms gained in each 10 s.
create macro steps_of(since_s, until_s) as generate_series(floor(since_s / 10)::bigint, ceil(until_s / 10)::bigint - 1);

create macro overlap_s(step, since_s, until_s) as least(until_s, step * 10 + 10) - greatest(since_s, step * 10);

create type histogram_measure as enum ('latency_s', 'output_tokens', 'prompt_tokens', 'queue_s', 'token_time_s', 'ttft_s');

create table scraped_buckets as
with cumulative as (
    select
        server,
        measure as metric,
        epoch(sampled_at) as until_s,
        step_s,
        upper_bound,
        sum(increase) as upto,
        bool_or(value < previous) as is_reset
    from measures
    join measured_series using (series_id)
    where is_dated and upper_bound is not null and increase >= 0
    group by server, metric, sampled_at, step_s, upper_bound
)

select
    server,
    case metric
        when 'e2e_request_latency_seconds_bucket' then 'latency_s'
        when 'time_to_first_token_seconds_bucket' then 'ttft_s'
        when 'inter_token_latency_seconds_bucket' then 'token_time_s'
        when 'request_queue_time_seconds_bucket' then 'queue_s'
        when 'request_prompt_tokens_bucket' then 'prompt_tokens'
        when 'request_generation_tokens_bucket' then 'output_tokens'
    end::histogram_measure as measure,
    -- After a reset, nothing says how much of a long gap the new process has seen.
    until_s - if(bool_or(is_reset) over whole_scrape, least(step_s, 300), step_s) as since_s,
    until_s,
    lag(upper_bound, 1, 0) over by_bound as lower,
    if(isinf(upper_bound), null, upper_bound) as upper,
    upto - coalesce(max(upto) over (by_bound rows between unbounded preceding and 1 preceding), 0) as count
from cumulative
window
    by_bound as (partition by server, metric, until_s, step_s order by upper_bound),
    whole_scrape as (by_bound rows between unbounded preceding and unbounded following)
qualify count > 1e-9;

create table engine_histograms as
select
    server,
    step,
    measure,
    lower,
    upper,
    sum(count * overlap_s(step, since_s, until_s) / (until_s - since_s)) as count
from (select *, unnest(steps_of(since_s, until_s)) as step from scraped_buckets where measure is not null)
where step >= bucket(day_start()) and step < bucket(day_end())
group by server, step, measure, lower, upper;
