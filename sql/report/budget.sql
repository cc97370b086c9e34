-- budget: one row per deployment, with what its error budget rests on in one period.
with period_traffic as (from traffic where (step >= 0) = $is_current)

from _budget('period_traffic', $since::timestamptz, $until::timestamptz)
