-- placed_records: one row for each group of records that describe the same request.
-- Each column comes from the best-ranked record that has it. A record without a rank is only counted.
create table merged_records as
with members as (
    select single_records.*, same_requests."group", rank
    from single_records
    join same_requests using (file_row)
)

select
    arg_min(columns(* exclude (
        "group", rank, records, recorded_by, request_id, address, caller, started_at, latency_s, prompt
    )), rank),
    arg_min(prompt, rank) as prompt,
    count(*) as records,
    string_agg(distinct coalesce(recorded_by, 'client'), '+' order by coalesce(recorded_by, 'client')) as recorded_by,
    -- A proxy knows the replica's address. Its id is only assumed, and its caller is only a user agent.
    arg_min(address, (coalesce(recorded_by, '') not in ('envoy', 'nginx', 'litellm'), rank)) filter (rank is not null) as address,
    arg_min(columns(['request_id', 'caller']), (coalesce(recorded_by, '') in ('envoy', 'nginx'), rank)) filter (rank is not null),
    -- A log event has only the time of the answer.
    arg_min(columns(['started_at', 'latency_s']), (latency_s is null, rank)) filter (rank is not null)
from members
group by "group";

update merged_records set recorded_by = null where recorded_by = 'client';

create or replace view placed_records as
select * from single_records anti join same_requests using (file_row)
union all by name
select * from merged_records;
