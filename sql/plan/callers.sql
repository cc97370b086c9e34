-- callers: a deployment's rows of caller_costs, the dearest first.
select caller, load_ratio, caller_cost as cost
from caller_costs($since, $until, $price, $prompt_weight, gpus := $gpus)
where deployment = $deployment and caller is not null
order by load_ratio desc, caller
