-- Whose requests fail, and whose take the most tokens?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
select
    caller,
    count(*) as requests,
    count(cause) as failed,
    count(cause) / count(*) as failure_rate,
    mode(cause) as top_cause,
    sum(prompt_tokens) as prompt_tokens,
    sum(completion_tokens) as completion_tokens
from requests
where
    is_served is not false
    and ($server::varchar is null or $server::varchar in (server, deployment))
    and ($since::timestamptz is null or started_at >= $since::timestamptz)
    and ($until::timestamptz is null or started_at < $until::timestamptz)
group by caller
order by failed desc, requests desc, caller
