-- costs: a deployment's row of token_costs.
select * exclude (deployment) from token_costs($since, $until, $price, gpus := $gpus) where deployment = $deployment
