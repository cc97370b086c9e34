-- measures: the samples that `readings` and `signals` are made from, without those that cannot be believed.
-- A series is one `part` of its server's figure: an engine, a finish reason, a GPU. Parts add up. Two series of the same
-- part are two exports of one figure, so only one of them is kept.
create table measured_series as
select
    series_id,
    engine_index,
    case
        when meaning = 'realtime_tokens_total' then 'realtime_' || (labels ->> 'mode') || '_total'
        when meaning = 'num_requests_waiting_by_reason' then 'waiting_for_' || (labels ->> 'reason')
        when meaning = 'engine_sleep_state' then 'sleep_state_' || (labels ->> 'sleep_state')
        when meaning = 'prompt_tokens_by_source_total' then 'prompt_' || (labels ->> 'source') || '_total'
        when meaning in ('web_requests_total', 'http_responses_total') then case
            when not regexp_matches(
                detail,
                '/(completions|responses|messages|embeddings|generate|invocations|score|rerank|transcriptions'
                || '|translations|classify|pooling|embed|encode)$'
            ) then null
            when regexp_matches(detail, '^(429|503)') then 'http_overloaded_total'
            else 'http_' || detail[1] || 'xx_total'
        end
        else meaning
    end as measure,
    hash(detail, custom_labels, json_extract_string(labels, [
        'engine', 'dp_rank', 'model_name', 'engine_type', 'is_streaming', 'priority', 'le', 'gpu'
    ])) as part,
    name,
    detail,
    is_engine,
    (labels ->> 'engine_type') = 'decode' as is_decoder,
    container,
    container_rank,
    labels ->> 'instance' as instance,
    name ilike '%sglang%' as is_sglang,
    try_cast(labels ->> 'le' as double) as upper_bound,
    labels ->> 'gpu' as gpu,
    coalesce(nullif(labels ->> 'exported_pod', ''), nullif(labels ->> 'pod', '')) as pod,
    try_cast(labels ->> 'max_lora' as bigint) as adapter_slots,
    len(list_distinct(regexp_extract_all(
        concat(labels ->> 'running_lora_adapters', ',', labels ->> 'waiting_lora_adapters'), '[^,]+'
    ))) as adapters
from (select * replace (name::varchar as name, meaning::varchar as meaning, labels::varchar as labels) from series where is_used)
where measure is not null and not regexp_matches(measure, '^container_|xid');

create table known_samples as
with finite as (
    select server, series_id, sampled_at, value, is_dated, path, line, epoch_us(sampled_at) // 3600000000 as hour
    from samples
    semi join measured_series using (series_id)
    where server is not null and isfinite(value)
),

hourly as (
    select server, series_id, hour, count(*) as samples from finite group by server, series_id, hour
),

-- A node's exporters describe all of its pods. Where they name several, only the server's own is kept.
of_this_server as (
    select
        *,
        max(container) filter (is_engine and container_rank > 0) over (partition by server) as engine_container
    from hourly
    join measured_series using (series_id)
    qualify
        case
            when is_engine then true
            -- A router or a gateway may count HTTP requests under the same name.
            when starts_with(measure, 'http_')
                then bool_or(is_engine) over (partition by server, instance, pod)
            else pod is null or contains(server::varchar, pod) or count(distinct pod) over (partition by server, measure, hour) = 1
        end
),

-- cAdvisor has a series for each container that has a CPU limit, and one for the pod that adds up their throttling.
of_the_engine as (
    select *
    from of_this_server
    window by_measure as (partition by server, measure, hour)
    qualify not starts_with(measure, 'cpu_') or case
        when container is null then count(container) over by_measure = 0
        when engine_container is not null then container = engine_container
        else container_rank = greatest(max(container_rank) over by_measure, 1)
    end
),

chosen as (
    select server, series_id, hour
    from of_the_engine
    qualify row_number() over (partition by server, measure, part, hour order by samples desc, container, series_id) = 1
)

select * exclude (hour) from finite semi join chosen using (server, series_id, hour);

-- A range query whose step is shorter than the scrape interval repeats each scrape, which would look like a halt.
-- It shows as a busy server whose figures never change from one sample to the next and the next again.
create table repeated_scrapes as
with scrapes as (
    select
        server,
        sampled_at,
        sum(value order by series_id) as checksum,
        max(value) filter (measure = 'num_requests_running') > 0 as is_busy
    from known_samples
    join measured_series using (series_id)
    where measure in (
        'num_requests_running', 'kv_cache_usage_perc', 'generation_tokens_total', 'prompt_tokens_total',
        'avg_generation_throughput_toks_per_s', 'realtime_decode_total'
    )
    group by server, sampled_at
    having bool_or(
        measure in ('avg_generation_throughput_toks_per_s', 'realtime_decode_total')
        or (measure = 'generation_tokens_total' and not is_sglang)
    )
),

compared as (
    select
        *,
        checksum is distinct from lag(checksum) over in_order as is_changed,
        epoch(sampled_at) - epoch(lag(sampled_at) over in_order) as step_s
    from scrapes
    window in_order as (partition by server order by sampled_at)
),

aged as (
    select
        *,
        epoch(sampled_at) - max(epoch(sampled_at)) filter (is_changed) over (
            partition by server order by sampled_at rows between unbounded preceding and 1 preceding
        ) as since_change_s
    from compared
),

resampled as (
    select server, median(since_change_s) filter (is_changed and is_busy) + median(step_s) as longest_repeat_s
    from aged
    group by server
    having
        count(since_change_s) filter (is_changed and is_busy) >= 3
        and quantile_disc(since_change_s, 0.1) filter (is_changed and is_busy) between 1.5 * median(step_s) and 300
)

select server, sampled_at
from aged
join resampled using (server)
where not is_changed and since_change_s <= longest_repeat_s;

create table measures as
with scraped as (
    select known_samples.*, regexp_matches(measure, '_(total|sum|count|bucket)$') as is_counter
    from known_samples
    join measured_series using (series_id)
    anti join repeated_scrapes using (server, sampled_at)
),

-- A failed scrape may be stored as 0, after which a counter goes on from where it was. That is no reset.
gaps as (
    select server, series_id, sampled_at
    from scraped
    semi join (
        select server, series_id from scraped where is_counter
        group by server, series_id
        having max(sampled_at) filter (value = 0) > min(sampled_at) filter (value > 0)
    ) using (server, series_id)
    window in_order as (partition by server, series_id order by sampled_at)
    qualify value = 0 and lag(value) over in_order > 0 and lead(value) over in_order >= lag(value) over in_order
),

stepped as (
    select
        scraped.*,
        epoch(sampled_at) - epoch(lag(sampled_at) over in_order) as step_s,
        lag(value) over in_order as previous
    from scraped
    anti join gaps using (server, series_id, sampled_at)
    window in_order as (partition by server, series_id order by sampled_at)
),

-- Some counters of failures are exported only from their first failure on, so their first value is a rise.
born as (
    select firsts.server, firsts.series_id, firsts.sampled_at, min(gauges.step_s) as step_s
    from (
        select server, arg_min(series_id, sampled_at) as series_id, min(sampled_at) as sampled_at, arg_min(path, sampled_at) as path
        from known_samples
        join measured_series using (series_id)
        where
            regexp_matches(measure, '^http_[45o]|num_.*(aborted|failed|timeout|expired).*_total$|^linker_|^admission_')
            or (measure = 'request_success_total' and detail in ('error', 'abort', 'repetition'))
        group by server, measure, part
    ) as firsts
    join (
        select * from stepped semi join (from measured_series where measure = 'num_requests_running') using (series_id)
    ) as gauges using (server, sampled_at, path)
    where gauges.step_s between 0.001 and 300
    group by firsts.server, firsts.series_id, firsts.sampled_at
),

-- Some dashboards export the cache's usage as a percentage. One value above 1 among ratios is only a bad sample.
percentages as (
    select server, series_id, 100 as scale
    from known_samples
    join measured_series using (series_id)
    where measure = 'kv_cache_usage_perc'
    group by server, series_id
    having count(*) filter (value between 1.001 and 101) >= least(2, count(*))
)

select
    stepped.* exclude (value, is_counter, step_s),
    value / coalesce(scale, 1) as value,
    coalesce(stepped.step_s, born.step_s) as step_s,
    case
        when born.step_s is not null then value
        when is_counter and stepped.step_s > 0 and stepped.step_s <= margin_s() then counter_delta(value, previous)
    end as increase
from stepped
left join born using (server, series_id, sampled_at)
left join percentages using (server, series_id);

drop table known_samples;
