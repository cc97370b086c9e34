-- Who sends the traffic, and how long do they wait?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- If empty: Nothing counts requests. It takes a trace, a LiteLLM gateway's log or metrics, or the engine's metrics.
-- The first of these that there is gives the rows: traces that name a caller, metrics with a label for one, and the
-- engine's metrics by model name. vLLM's own metrics name no caller.
with traced as (
    select
        caller,
        'requests' as basis,
        count(*) as requests,
        sum(prompt_tokens) as prompt_tokens,
        sum(completion_tokens) as completion_tokens,
        avg(latency_s) as latency_mean_s,
        if(max(caller) over () is not null, 1, 4) as preference
    from requests
    where
        ($server::varchar is null or $server::varchar in (server, deployment))
        and ($since::timestamptz is null or started_at >= $since::timestamptz)
        and ($until::timestamptz is null or started_at < $until::timestamptz)
    group by caller
),

rises as (
    select
        case
            when name like 'litellm_input%' or meaning = 'prompt_tokens_total' then 'prompt'
            when name like 'litellm_output%' or meaning = 'generation_tokens_total' then 'completion'
            else regexp_extract(name, '[a-z]+$')
        end as figure,
        labels,
        sampled_at,
        counter_delta(value, lag(value) over (partition by server, name, labels order by sampled_at)) as rise
    from metric_samples
    where
        (
            meaning in (
                'e2e_request_latency_seconds_count', 'e2e_request_latency_seconds_sum', 'prompt_tokens_total',
                'generation_tokens_total'
            )
            or regexp_full_match(name, 'litellm_((in|out)put_tokens(_metric)?_total|request_total_latency_metric_(count|sum))')
        )
        and not isnan(value)
        and ($server::varchar is null or server in (select server from sources where $server::varchar in (server, deployment)))
),

series as (
    select figure, labels, sum(rise) as rise
    from rises
    where
        ($since::timestamptz is null or sampled_at >= $since::timestamptz)
        and ($until::timestamptz is null or sampled_at < $until::timestamptz)
    group by figure, labels
),

named as (
    select
        *,
        -- LiteLLM writes "None" for a label without a value.
        [
            label for label in ['team_alias', 'api_key_alias', 'team', 'tenant', 'caller', 'end_user', 'user', 'model_name']
            if (labels ->> label) not in ('', 'None')
        ][1] as label,
        json_exists(labels, 'team_alias') or json_exists(labels, 'api_key_alias') or label <> 'model_name' as has_caller
    from series
),

scraped as (
    select
        labels ->> label as caller,
        coalesce('label ' || label, 'metrics') as basis,
        round(sum(rise) filter (figure = 'count'))::bigint as requests,
        round(sum(rise) filter (figure = 'prompt'))::bigint as prompt_tokens,
        round(sum(rise) filter (figure = 'completion'))::bigint as completion_tokens,
        sum(rise) filter (figure = 'sum') / nullif(sum(rise) filter (figure = 'count'), 0) as latency_mean_s,
        if(has_caller, 2, 3) as preference
    from named
    group by all
    having sum(rise) > 0
),

chosen as (
    from (from traced union all from scraped) qualify preference = min(preference) over ()
)

select
    caller,
    basis,
    requests,
    requests / sum(requests) over () as request_share,
    prompt_tokens,
    completion_tokens,
    latency_mean_s
from chosen
order by requests desc, caller
