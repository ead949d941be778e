-- Whether two targets differ.
-- $old  the baseline, such as a.old:fizz_buzz, or a suite such as a.old:bench_*
-- $new  the candidate, such as a.new:fizz_buzz
-- $event = cycles  what to compare
-- $call = ''  all, for the program's real calls where they happen; or the number of one to replay
-- $args = ''  the program's arguments
-- $old_command = ''  for targets in a library, the program that calls the old one. Without $old, the commands are compared
-- $new_command = ''  the same for the new one
-- $lockstep = false  with call=all, true runs the two programs together, in turns
-- $data = ''  inputs of your own, such as {arg0: 'text', arg1: 4}
-- $inputs = ''  a pool, written like data; or explored
-- $setup = ''  a function of the same file that prepares its data

-- change: 0.05 is 5% more in the candidate, with its 95% interval.
SELECT coalesce(symbol, $new) AS function, mode, event, baseline_value AS old, candidate_value AS new, change, ci_low, ci_high,
    p_value, verdict, data, inputs
FROM (FROM compare(benchmark([$old, $new], name => ['old', 'new'], events => $event,
    call => nullif($call::text, ''), args => split_command(nullif($args::text, '')),
    lockstep => $lockstep, command => CASE WHEN $old_command || $new_command <> '' THEN [$old_command, $new_command] END,
    data => nullif($data, ''), inputs => nullif($inputs, ''), setup => nullif($setup, '')))
    -- Only a suite has this column.
    UNION ALL BY NAME SELECT NULL::text AS symbol WHERE false)
ORDER BY function, mode;
