-- Fails, for a CI job, if the new command is slower than the old. It is also what regression does with only these.
-- $old_command  the baseline, such as './old big.json'
-- $new_command  the candidate
-- $tolerance = 0.02  the slowdown that passes: 0.02 is 2%
-- $lockstep = false  true runs the two together, in turns, for a tenth of the noise. They must not share a file or a port
-- $runs = 20  of each command, once counted and once sampled
-- $event = task-clock,duration_time  what to compare
-- $call_graph = ''  fp or dwarf compares the functions with their callees too

.report compare_commands

-- An empty or inconclusive comparison must not pass for a good one.
WITH judged AS (
    SELECT event, change, lockstep <> $lockstep AS was_apart, verdict = 'higher' AND coalesce(change > $tolerance, true) AS is_slower,
        verdict <> 'inconclusive' OR coalesce(n_candidate >= 3 AND ci_high <= greatest($tolerance, 0.04), false) AS is_sure
    FROM programs),
blamed AS (
    SELECT array_to_string(arg_max(symbol, candidate_value - baseline_value, 3), ', ') AS names
    FROM changed_functions WHERE verdict = 'higher' AND cost = 'self')
SELECT assert(coalesce(count_if(is_slower), 0) = 0, concat('regression: ',
        string_agg(concat(event, ' rose by ', round(100 * change, 1), '%'), ', ') FILTER (WHERE is_slower), '; most in ' || max(names)))
    AND assert(coalesce(count_if(was_apart AND NOT is_sure), 0) = 0, 'inconclusive: a command sleeps or waits, so wall time was '
        || 'measured without lockstep, and may have risen. Set more runs, or event=task-clock to judge CPU time alone')
    AND assert(coalesce(bool_or(is_sure), false), 'inconclusive: a regression cannot be ruled out. ' || CASE
        WHEN count(event) = 0 THEN 'Nothing could be compared' WHEN $lockstep THEN 'Set more runs' ELSE 'Set lockstep=true, or more runs' END) AS passed
FROM judged, blamed;
