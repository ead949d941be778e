-- Fails, for a CI job, if the new target is slower than the old by more than a tolerance.
-- $old  the baseline, such as a.old:fizz_buzz
-- $new  the candidate, such as a.new:fizz_buzz
-- $tolerance = 0.02  the slowdown that passes: 0.02 is 2%
-- $event = cycles  what to compare
-- $call = ''  all, for the program's real calls where they happen; or the number of one to replay
-- $args = ''  the program's arguments
-- $old_command = ''  for targets in a library, the program that calls the old one
-- $new_command = ''  the same for the new one
-- $data = ''  inputs of your own, such as {arg0: 'text', arg1: 4}
-- $inputs = ''  a pool, written like data; or explored
-- $setup = ''  a function of the same file that prepares its data

CREATE OR REPLACE TABLE comparison AS
FROM compare(benchmark([$old, $new], name => ['old', 'new'], events => $event,
    call => nullif($call::text, ''), args => split_command(nullif($args::text, '')),
    command => CASE WHEN $old_command || $new_command <> '' THEN [$old_command, $new_command] END,
    data => nullif($data, ''), inputs => nullif($inputs, ''), setup => nullif($setup, '')));

SELECT mode, event, baseline_value AS old, candidate_value AS new, change, ci_low, ci_high, verdict, data, inputs
FROM comparison;

-- An empty or inconclusive comparison must not pass for a good one.
SELECT assert(count(*) > 0 AND count(*) FILTER (WHERE verdict = 'inconclusive') = 0, 'nothing could be compared') AS compared
FROM comparison;

-- change is NULL where the old value is 0.
SELECT mode, assert(verdict <> 'higher' OR coalesce(change <= $tolerance, false),
                    concat('regression: ', mode, ' ', event, ' went from ', round(baseline_value, 2), ' to ', round(candidate_value, 2))) AS passed
FROM comparison;
