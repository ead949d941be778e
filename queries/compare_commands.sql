-- Whether two commands differ, and in which functions. It is also what compare does with only these.
-- $old_command  the baseline, such as './old big.json'
-- $new_command  the candidate
-- $lockstep = false  true runs the two together, in turns, for a tenth of the noise. They must not share a file or a port
-- $runs = 20  of each command, once counted and once sampled
-- $event = task-clock,duration_time  what to compare
-- $call_graph = ''  fp or dwarf compares the functions with their callees too

SELECT $old_command AS old, $new_command AS new, $runs AS runs, $lockstep AS lockstep;

CREATE OR REPLACE TABLE counted AS
FROM counting([$old_command, $new_command], name => ['old', 'new'], events => $event, runs => $runs, lockstep => $lockstep);

-- Lockstep cannot time a program that sleeps or waits.
CREATE OR REPLACE TABLE untimed AS
SELECT true AS has_waited FROM counted WHERE $event LIKE '%duration_time%' GROUP BY name HAVING count(duration_time) = 0 LIMIT 1;

-- The join runs the two again, one after the other, only if that is so.
CREATE OR REPLACE TABLE programs AS
SELECT *, $lockstep AS lockstep FROM compare(counted, events => $event)
UNION ALL SELECT apart.*, false FROM untimed, compare(
    counting([$old_command, $new_command], name => ['old', 'new'], events => 'duration_time', runs => $runs),
    events => 'duration_time') apart;

-- The whole programs. change: 0.05 is 5% more in the new one, with its 95% interval. Times are in nanoseconds.
SELECT asked.event, round(baseline_value)::BIGINT AS old, round(candidate_value)::BIGINT AS new,
    round(change, 4) AS change, round(ci_low, 4) AS ci_low, round(ci_high, 4) AS ci_high,
    coalesce(verdict, 'not compared') AS verdict, lockstep
FROM unnest(string_split($event, ',')) WITH ORDINALITY asked(event, place)
LEFT JOIN programs ON programs.event = regexp_replace(lower(trim(asked.event)), '[^a-z0-9]+', '_', 'g')
ORDER BY place;

CREATE OR REPLACE TABLE changed_functions AS
FROM compare(sampling([$old_command, $new_command], name => ['old', 'new'], events => 'cpu-clock', runs => $runs,
    lockstep => $lockstep, call_graph => nullif($call_graph, '')))
WHERE significant;

-- The functions whose CPU time changed, in nanoseconds for one run. With the same code, a function is called more, or
-- on other data.
SELECT symbol AS function, cost, round(baseline_value)::BIGINT AS old, round(candidate_value)::BIGINT AS new,
    round(change, 4) AS change, round(ci_low, 4) AS ci_low, round(ci_high, 4) AS ci_high, verdict, code_changed
FROM changed_functions ORDER BY abs(candidate_value - baseline_value) DESC, cost LIMIT 20;
