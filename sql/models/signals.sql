-- signals: the engines' own figures for each 10 s, filled in from spans and client traces where they have none.
-- A request counts in the step in which it ended, as it does in vLLM's histograms.
with ended as (
    select
        server,
        deployment,
        floor(end_s / 10)::bigint as step,
        count(*) as requests,
        count(*) as latency_count,
        sum(latency_s) as latency_sum_s,
        nullif(count(ttft_s), 0) as ttft_count,
        sum(ttft_s) as ttft_sum_s,
        nullif(count(*) filter (has_client_record), 0) as client_count,
        sum(latency_s) filter (has_client_record) as client_sum_s,
        nullif(count(queue_s), 0) as phase_count,
        sum(queue_s) as queue_sum_s,
        sum(prefill_s) as prefill_sum_s,
        sum(decode_s) as decode_sum_s,
        nullif(count(completion_tokens), 0) as size_count,
        sum(prompt_tokens) filter (completion_tokens is not null) as prompt_sum_tokens,
        sum(completion_tokens) as output_sum_tokens,
        sum(prompt_tokens) as prompt_tokens,
        sum(prompt_tokens - cached_tokens) as computed_tokens,
        sum(prompt_tokens) filter (cached_tokens is not null) as prefix_queries,
        sum(cached_tokens) as prefix_hits,
        quantile_cont(latency_s, 0.5) as latency_p50_s,
        quantile_cont(latency_s, 0.95) as latency_p95_s,
        quantile_cont(ttft_s, 0.5) as ttft_p50_s,
        quantile_cont(ttft_s, 0.95) as ttft_p95_s
    from timed
    group by server, deployment, step
),

open_steps as (
    select
        *,
        start_s + coalesce(queue_s, 0) as admitted_s,
        start_s + coalesce(ttft_s, queue_s, 0) as first_token_s,
        greatest(least(end_s, step * 10 + 10) - greatest(start_s, step * 10), 0) as open_s,
        greatest(least(end_s, step * 10 + 10) - greatest(admitted_s, step * 10), 0) as running_s,
        greatest(least(end_s, step * 10 + 10) - greatest(first_token_s, step * 10), 0) as generating_s
    from (select *, unnest(generate_series(floor(start_s / 10)::bigint, floor(end_s / 10)::bigint)) as step from timed)
),

in_flight as (
    select
        server,
        deployment,
        step,
        sum(running_s) / 10 as running,
        sum(open_s - running_s) filter (queue_s is not null) / 10 as waiting,
        sum(completion_tokens * generating_s / nullif(end_s - first_token_s, 0)) as output_tokens,
        sum(generating_s) filter (completion_tokens is not null) as decoding_s
    from open_steps
    group by server, deployment, step
),

traced as (
    select
        ended.* exclude (server, deployment, step, requests),
        in_flight.*,
        coalesce(requests, 0) as requests
    from in_flight
    left join ended
        on ended.server is not distinct from in_flight.server and ended.deployment = in_flight.deployment and ended.step = in_flight.step
),

engines as (
    select engine_signals.*, deployments.deployment from engine_signals join deployments using (server)
),

-- Where replicas report for themselves, a trace that cannot name the replica would count the same requests again.
replicas as (
    select deployment, step, count(latency_count) > 0 as have_latency, count(coalesce(running, output_tokens, requests)) > 0 as have_load
    from engines
    group by deployment, step
),

unplaced as (
    select
        deployment, step, client_count, client_sum_s,
        if(coalesce(have_load, false), null, columns([
            'requests', 'running', 'waiting', 'output_tokens', 'decoding_s', 'prompt_tokens', 'computed_tokens'
        ])),
        if(coalesce(have_latency, false), null, columns('^(latency|ttft|phase|queue|prefill|decode|size|prefix)_|_sum_tokens$'))
    from traced
    left join replicas using (deployment, step)
    where server is null
),

-- The figures of one measurement come from one source. Quantiles of single requests are better than those of buckets.
sources as (
    select *, 2 as preference from engines
    union all by name
    select server, deployment, step, columns('_p\d\d_s$'), 1 as preference from traced where server is not null
    union all by name
    -- A trace may hold only some of the requests. Its time per token then stands for the engine's tokens.
    select traced.* replace (traced.decoding_s * coalesce(engines.output_tokens / nullif(traced.output_tokens, 0), 1) as decoding_s), 3 as preference
    from traced
    left join engines using (server, step)
    where server is not null
    union all by name
    select *, 3 as preference from unplaced
),

merged as (
    select
        server,
        coalesce(arg_min(deployment, preference), server) as deployment,
        step,
        bool_or(is_counter_reset) as is_counter_reset,
        round(arg_min(columns(* exclude (server, deployment, step, preference, is_counter_reset))::double, preference), 6)
    from sources
    group by server, if(server is null, sources.deployment, null), step
)

select * replace (coalesce(resolution_s, 10) as resolution_s), to_timestamp(step * 10) as started_at
from merged
order by deployment, server, step
