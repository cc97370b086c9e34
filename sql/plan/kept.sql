-- On millions of rows, `time_bucket` is slow, since it goes through the calendar.
create or replace temp macro start_of(moment, length_s) as
make_timestamptz(epoch_us(moment) // (length_s::bigint * 1000000) * length_s * 1000000);

-- healthy(table): one deployment's rows in the period, without its engines' faults.
-- planned(table): those of them that no note excludes.
create or replace temp macro healthy(table_name) as table
from query_table(table_name)
where
    deployment = getvariable('plan_deployment')
    and started_at >= getvariable('plan_since') and started_at < getvariable('plan_until')
    and not is_faulty(started_at, server);

create or replace temp macro planned(table_name) as table
from healthy(table_name) where not is_excluded(started_at, server);

create or replace temp macro hour_of(moment) as epoch_us(moment) // 3600000000;

-- planned_hours(table, hours): those in some hours, which count from the epoch. The range lets files be skipped.
create or replace temp macro planned_hours(table_name, hours) as table
from planned(table_name)
where
    started_at >= to_timestamp(list_min(hours) * 3600) and started_at < to_timestamp((list_max(hours) + 1) * 3600)
    and hour_of(started_at) in (select unnest(hours));
