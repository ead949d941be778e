-- Fails, for a CI job, if the new target is slower than the old by more than a tolerance.
-- $old  the baseline, such as a.old:fizz_buzz, or a suite such as a.old:bench_*
-- $new  the candidate, such as a.new:fizz_buzz
-- $tolerance = 0.02  the slowdown that passes: 0.02 is 2%
-- $event = cycles  what to compare
-- $call = ''  all, for the program's real calls where they happen; or the number of one to replay
-- $args = ''  the program's arguments
-- $old_command = ''  for targets in a library, the program that calls the old one. Without $old, the commands are compared
-- $new_command = ''  the same for the new one
-- $lockstep = false  with call=all, true runs the two programs together, in turns
-- $data = ''  inputs of your own, such as {arg0: 'text', arg1: 4}
-- $inputs = ''  a pool, written like data; or explored
-- $setup = ''  a function of the same file that prepares its data

CREATE OR REPLACE TABLE comparison AS
FROM compare(benchmark([$old, $new], name => ['old', 'new'], events => $event,
    call => nullif($call::text, ''), args => split_command(nullif($args::text, '')),
    lockstep => $lockstep, command => CASE WHEN $old_command || $new_command <> '' THEN [$old_command, $new_command] END,
    data => nullif($data, ''), inputs => nullif($inputs, ''), setup => nullif($setup, '')))
-- Only a suite has this column.
UNION ALL BY NAME SELECT NULL::text AS symbol WHERE false;

SELECT coalesce(symbol, $new) AS function, mode, event, baseline_value AS old, candidate_value AS new,
    change, ci_low, ci_high, verdict, code_changed, n_candidate AS runs, data, inputs
FROM comparison ORDER BY verdict <> 'higher', function, mode;

-- change is NULL where the old value is 0. An empty or inconclusive comparison must not pass for a good one.
WITH judged AS (
    SELECT concat(symbol || ' ', mode, ' ', event) AS what, baseline_value, candidate_value,
        verdict = 'higher' AND coalesce(change > $tolerance, true) AS is_slower,
        verdict = 'inconclusive' AND NOT coalesce(method = 'paired' AND n_candidate >= 3
                                                  AND ci_high <= greatest($tolerance, 0.04), false)
            -- The same code cannot be slower on the same inputs.
            AND (code_changed IS NOT FALSE OR $call::text <> '' OR $setup <> '') AS is_unsure
    FROM comparison)
SELECT assert(count(*) > 0, 'nothing could be compared')
    AND assert(count_if(is_slower) = 0, 'regression: ' || string_agg(
        concat(what, ' went from ', round(baseline_value, 2), ' to ', round(candidate_value, 2)), '; ') FILTER (WHERE is_slower))
    AND assert(count_if(is_unsure) = 0, 'inconclusive: ' || string_agg(what, '; ') FILTER (WHERE is_unsure)) AS passed
FROM judged;
