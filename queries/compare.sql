-- Whether two targets differ, measured in lockstep.
-- $old  the baseline, such as a.old:fizz_buzz
-- $new  the candidate, such as a.new:fizz_buzz
-- $event = cycles  what to compare

-- change: 0.05 is 5% more in the candidate, with its 95% interval.
SELECT mode, event, baseline_value AS old, candidate_value AS new, change, ci_low, ci_high, p_value, verdict
FROM compare(benchmark([$old, $new], name => ['old', 'new'], events => $event));
