-- histograms: a deployment's buckets of the $measures, in each of the $hours.
select hour_of(started_at) as hour, measure, lower, upper, sum(count) as count
from planned_hours('histograms', $hours)
where list_contains($measures, measure)
group by all
order by all
