-- recorded: the sizes of up to $most recorded requests in each of the $hours.
select hour, unnest(sizes, recursive := true)
from (
    select
        hour_of(started_at) as hour,
        min_by({prompt_tokens: prompt_tokens, cached_tokens: cached_tokens, output_tokens: completion_tokens},
            hash(started_at, prompt_tokens, completion_tokens), $most) as sizes
    from planned_hours('requests', $hours)
    where is_dated and prompt_tokens > 0 and completion_tokens > 0
    group by hour
)
order by all
