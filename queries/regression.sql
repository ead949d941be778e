-- Fails, for a CI job, if the new target is slower than the old by more than a tolerance.
-- $old  the baseline, such as a.old:fizz_buzz
-- $new  the candidate, such as a.new:fizz_buzz
-- $tolerance = 0.02  the slowdown that passes: 0.02 is 2%
-- $event = cycles  what to compare

CREATE OR REPLACE TABLE comparison AS
FROM compare(benchmark([$old, $new], name => ['old', 'new'], events => $event));

SELECT mode, event, baseline_value AS old, candidate_value AS new, change, ci_low, ci_high, verdict FROM comparison;

-- An empty or inconclusive comparison must not pass for a good one.
SELECT assert(count(*) > 0 AND count(*) FILTER (WHERE verdict = 'inconclusive') = 0, 'nothing could be compared') AS compared
FROM comparison;

-- change is NULL where the old value is 0.
SELECT mode, assert(verdict <> 'higher' OR coalesce(change <= $tolerance, false),
                    concat('regression: ', mode, ' ', event, ' went from ', round(baseline_value, 2), ' to ', round(candidate_value, 2))) AS passed
FROM comparison;
