-- data_faults: one row per failed check, refused or partly read file, and doubt about a source's clock or server;
-- and per server with a start that never got ready, or with failures that nothing explains.
select
    'check' as kind,
    concat_ws(' in ', table_name || '.' || check_name, path) as subject,
    concat_ws(' ', min(detail), '(' || string_agg(distinct day, ', ' order by day) || ')') as detail
from period_checks
where not passed
group by table_name, check_name, path

union all

select
    'file',
    path,
    if(status = 'refused', concat('Refused: ', reason), format('{:,} of its records could not be read.', rejected))
from files
anti join other_files using (path)
where status = 'refused' or rejected > 0

union all

select distinct 'source', path, warning
from sources
anti join other_files using (path)
where warning is not null

union all

select
    'unexplained',
    coalesce(server, deployment, 'unknown'),
    if(
        kind = 'start',
        concat('It did not finish starting. ', arg_max(message, first_at)),
        format('Nothing explains {:,} of its failures. The table `outcomes` has them.', sum(records)::bigint)
    )
from outcomes
where outcome = 'unexplained' and first_at < getvariable('until') and last_at >= getvariable('since')
group by server, deployment, kind

order by all
