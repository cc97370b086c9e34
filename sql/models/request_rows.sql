-- joined: one narrow row per request that began on this day, with its server, its times and the load that it met.
-- `source` and `file_row` point to its staged record: the client's, else the answer that the server logged.
create table joined as
with served as (
    select
        request_id,
        attempt,
        coalesce(logged.server, spans.server) as server,
        coalesce(logged.deployment, spans.deployment) as deployment,
        coalesce(spans.started_at, logged.started_at) as started_at,
        coalesce(spans.latency_s, case when has_arrival then epoch(logged.ended_at) - epoch(logged.started_at) end) as latency_s,
        coalesce(spans.started_at is not null or logged.is_dated, false) as is_dated,
        coalesce(logged.finish_reason = 'error' or logged.fsm_failures > 0, false) as has_failed,
        spans.rowid as span_row,
        logged.rowid as log_row
    from spans
    full join logged using (request_id, attempt)
),

-- A client that timed out, or got an error, may never have learnt its request's id, and a proxy's id may not be
-- the server's. Its record is then the request's only row.
covered as (
    select
        server,
        deployment,
        min(started_at) - interval 5 second as since,
        max(on_utc(started_at, (coalesce(latency_s, 0) * 1e6)::bigint)) + interval 5 second as until,
        count(known_id) = 0 as has_no_ids
    from (
        select *, case when not is_id_assumed or request_id in (select request_id from served) then request_id end as known_id
        from clients
    )
    where is_dated
    group by server, deployment, bucket(started_at) // 60
    having count(known_id) < count(*)
),

unclaimed as (
    select served.*
    from served
    anti join clients using (request_id, attempt)
    where not exists (
        from covered
        where
            served.started_at between since and until
            and (served.span_row is null or served.has_failed or has_no_ids)
            and coalesce(covered.server = served.server, covered.deployment = served.deployment, true)
    )
),

answers as (
    select request_id, min(source) as source, arg_min(file_row, source) as file_row
    from placed_records
    where is_from_log
    group by request_id
),

matched as (
    select clients.*, served.* exclude (request_id, attempt) rename (
        server as served_by, deployment as served_in, started_at as served_at, latency_s as served_s, is_dated as is_served_dated
    )
    from clients
    left join served using (request_id, attempt)
),

-- Requests with an id show which replica an address or a model name stands for.
addresses as (
    select address, min(served_by) as server, min(served_in) as deployment
    from matched group by address having count(distinct served_by) = 1 and count(served_by) >= 3
    union all
    select address, min(ports.server), min(ports.deployment)
    from (select address from matched group by address having count(served_by) < 3)
    join ports on address like '%:' || ports.port
    group by address having count(distinct ports.server) = 1
),

-- Prometheus names each replica's address. Pods reuse addresses, so the latest one to be scraped there counts.
scraped as (
    select
        address,
        server,
        deployment,
        case when rank() over (partition by address order by min(first_at)) = 1 then '-infinity' else min(first_at) - interval 1 minute end as since
    from placements
    where kind = 'samples' and address is not null and server is not null
    group by address, server, deployment
    qualify count(*) over (partition by address, min(first_at)) = 1
        and not (regexp_matches(address, '^(localhost|127\.|0\.0\.0\.0)') and count(*) over (partition by address) > 1)
),

-- A StatefulSet's pod, or a compose service, is the first word of its host name.
named as (
    select address, min(server) as server, min(deployment) as deployment
    from (select distinct address from clients)
    join (select distinct server, deployment from placements) on server = regexp_extract(address, '^[^.:]+')
    group by address
),

located as (
    select
        matched.*,
        coalesce(addresses.server, scraped.server::place_name, named.server::place_name) as server_at_address,
        coalesce(addresses.deployment, scraped.deployment::place_name, named.deployment::place_name) as deployment_at_address
    from matched
    left join addresses using (address)
    left join named using (address)
    asof left join scraped on scraped.address = matched.address and matched.started_at >= scraped.since
),

models as (
    select
        model,
        case when count(distinct served_by) = 1 then min(served_by) end as server,
        min(served_in) as deployment
    from matched group by model having count(distinct served_in) = 1
),

everything as (
    select
        matched.source, file_row, request_id, span_row, log_row, true as has_client_record, records,
        coalesce(served_by, matched.server, server_at_address, case when matched.deployment is null then models.server end) as server,
        coalesce(served_in, matched.deployment, deployment_at_address, models.deployment, matched.model, 'unplaced') as deployment,
        case
            when served_by is not null and served_by is distinct from matched.server then 'request_id'
            when matched.server is not null then 'source'
            when server_at_address is not null then 'address'
            when matched.deployment is null and models.server is not null then 'model'
        end as server_basis,
        -- `created` is in whole seconds, so a span knows the start better than a record without timings.
        case
            when not matched.is_dated or (matched.latency_s is null and span_row is not null)
                then coalesce(served_at, matched.started_at)
            else matched.started_at
        end as started_at,
        coalesce(matched.latency_s, served_s) as latency_s,
        matched.is_dated or coalesce(is_served_dated, false) as is_dated,
        hash(identity, attempt) as identity
    from located as matched
    left join models using (model)
    union all
    select
        answers.source, answers.file_row, request_id, span_row, log_row, false, 0, server, coalesce(deployment, 'unplaced'),
        case when server is not null then 'source' end, started_at, latency_s, is_dated, hash(request_id, attempt, started_at)
    from unclaimed
    left join answers using (request_id)
)

select
    * exclude (identity),
    (hash(identity, started_at) >> 1)::bigint as request_key,
    on_utc(started_at, (latency_s * 1e6)::bigint) as ended_at
from everything
where started_at >= day_start() and started_at < day_end();

-- A join on server and bucket: a range join of requests and readings would grow with their product.
create table peaks as
select request_key, max(kv_usage_ratio) as peak_kv_usage_ratio, max(waiting) as peak_waiting
from (
    select
        request_key,
        server,
        unnest(generate_series(
            bucket(started_at), least(bucket(coalesce(ended_at, started_at)), bucket(started_at) + margin_s() // 10)
        )) as bucket
    from joined
    where is_dated
)
join pressure using (server, bucket)
group by request_key;
