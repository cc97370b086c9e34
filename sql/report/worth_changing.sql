-- worth_changing: one row per server and change, for the runs that were up in the period.
select
    worth_changing.server,
    worth_changing.rule,
    worth_changing.stake,
    worth_changing.title,
    worth_changing.evidence,
    worth_changing.change,
    worth_changing.gain,
    worth_changing.path,
    worth_changing.line
from worth_changing
where
    worth_changing.run_started_at < getvariable('until')
    and worth_changing.server in (select sources.server from sources where sources.last_at >= getvariable('since'))
order by worth_changing.server, worth_changing.rule
