-- What a function's time depends on, with the causes ranked by their measured effect.
-- $target  a function, region or snippet, such as a.out:fizz_buzz
-- $call = ''  the number of a real call to replay, from 1
-- $args = ''  the program's arguments
-- $command = ''  for a target in a library, the program that calls it
-- $data = ''  inputs of your own, such as {arg0: [1, 3, 5]}, whose lists make a pool
-- $inputs = ''  instead of data, explored
-- $setup = ''  a function of the same file that prepares its data
-- $arg0 = ''  instead of data, integers for its first argument, such as 1,3,5

-- Each experiment changes one thing. Those that WHERE rules out are not run.
-- Without a real call, each is made twice, by its two seeds, so that a busy spell shows in its error. restore repeats one
-- call, which takes away the cost of state that the function itself moves on. Making something cold also wipes the
-- history of branches, so those experiments mispredict on both sides.
CREATE OR REPLACE TABLE diagnose_samples AS
SELECT 'counted' AS experiment, source.cycles AS counter, * EXCLUDE (source, in_place)
FROM benchmark($target, mode => 'latency', events => 'cycles,duration_time,instructions',
    call => nullif($call::text, ''), args => split_command(nullif($args::text, '')), command => nullif($command, ''),
    inputs => nullif($data || $inputs || CASE WHEN $arg0::text <> '' THEN '{arg0: [' || $arg0::text || ']}' ELSE '' END, ''), setup => nullif($setup, ''))
UNION ALL BY NAME
SELECT 'top-down' AS experiment, * EXCLUDE (source, in_place) FROM benchmark($target, mode => 'throughput', samples => 10, runs => 2,
    events => CASE WHEN can_count('topdown-*') THEN 'topdown-*' ELSE 'duration_time' END,
    call => nullif($call::text, ''), args => split_command(nullif($args::text, '')), command => nullif($command, ''),
    inputs => nullif($data || $inputs || CASE WHEN $arg0::text <> '' THEN '{arg0: [' || $arg0::text || ']}' ELSE '' END, ''), setup => nullif($setup, ''))
WHERE can_count('topdown-*')
UNION ALL BY NAME
SELECT CASE WHEN config.dcache = 'cold' THEN 'data cache' WHEN config.dtlb = 'cold' THEN 'TLB' WHEN config.icache = 'cold' THEN 'instruction cache'
            WHEN config.branch = 'unpredictable' THEN 'branch' ELSE 'replayed' END AS experiment,
       in_place.cycles AS cycles_in_place, * EXCLUDE (source, in_place)
FROM benchmark($target, events => 'cycles', samples => 35, runs => 7,
    config => [{dcache: 'hot'}, {dcache: 'cold'}, {dtlb: 'cold'}, {icache: 'cold'}, {branch: 'unpredictable'}],
    call => nullif($call::text, ''), args => split_command(nullif($args::text, '')), command => nullif($command, ''))
WHERE $call::text <> ''
UNION ALL BY NAME
SELECT mode || ' ' || config.branch AS experiment, * EXCLUDE (source, in_place) FROM benchmark($target, events => 'cycles', samples => 20, runs => 5,
    config => {seed: [1, 2], branch: ['predictable', 'unpredictable']},
    args => split_command(nullif($args::text, '')),
    inputs => nullif($data || $inputs || CASE WHEN $arg0::text <> '' THEN '{arg0: [' || $arg0::text || ']}' ELSE '' END, ''), setup => nullif($setup, ''))
WHERE $call::text = ''
UNION ALL BY NAME
SELECT config.dcache || ' cache' AS experiment, * EXCLUDE (source, in_place) FROM benchmark($target, mode => 'latency', events => 'cycles', samples => 20, runs => 5,
    config => {seed: [1, 2], branch: 'unpredictable', dcache: ['hot', 'cold']}, restore => true,
    args => split_command(nullif($args::text, '')),
    inputs => nullif($data || $inputs || CASE WHEN $arg0::text <> '' THEN '{arg0: [' || $arg0::text || ']}' ELSE '' END, ''), setup => nullif($setup, ''))
WHERE $call::text = ''
UNION ALL BY NAME
SELECT 'cold TLB' AS experiment, * EXCLUDE (source, in_place) FROM benchmark($target, mode => 'latency', events => 'cycles', samples => 20, runs => 5,
    config => {seed: [1, 2], branch: 'unpredictable', dtlb: 'cold'}, restore => true,
    args => split_command(nullif($args::text, '')),
    inputs => nullif($data || $inputs || CASE WHEN $arg0::text <> '' THEN '{arg0: [' || $arg0::text || ']}' ELSE '' END, ''), setup => nullif($setup, ''))
WHERE $call::text = ''
UNION ALL BY NAME
SELECT 'aligned to ' || config.code AS experiment, * EXCLUDE (source, in_place) FROM benchmark($target, mode => 'throughput', events => 'cycles', samples => 20, runs => 5,
    config => {seed: [1, 2], code: [8, 16, 32, 64]},
    args => split_command(nullif($args::text, '')),
    inputs => nullif($data || $inputs || CASE WHEN $arg0::text <> '' THEN '{arg0: [' || $arg0::text || ']}' ELSE '' END, ''), setup => nullif($setup, ''))
WHERE $call::text = ''
UNION ALL BY NAME
SELECT 0.0 AS topdown_retiring, 0.0 AS topdown_bad_spec, 0.0 AS topdown_fe_bound, 0.0 AS topdown_be_bound WHERE false;

-- error: the 95% interval across processes, half the gap between the repeats, 2% for drift, a fence's 3 cycles,
-- and the 12 that making something cold may cost a function that touches nothing.
CREATE OR REPLACE TABLE diagnose_experiments AS
SELECT experiment, p50(cycles) AS cycles, p50(nanoseconds) AS nanoseconds, bool_or(fenced) AS fenced,
       2.3 * stddev(cycles) / sqrt(count(*))
       + coalesce(abs(p50(cycles) FILTER (WHERE seed = 1) - p50(cycles) FILTER (WHERE seed = 2)) / 2, 0)
       + 0.02 * p50(cycles) + CASE WHEN bool_or(fenced) THEN 3 ELSE 0 END + CASE WHEN bool_or(cold) THEN 12 ELSE 0 END AS error
FROM (
    SELECT experiment, config.seed, run, bool_or(harness.method = 'fenced') AS fenced,
           bool_or('cold' IN (config.dcache, config.dtlb, config.icache)) AS cold,
           CASE WHEN bool_or(harness.stateful) THEN sum(cycles) / sum(operations) ELSE p50(cycles / operations) END AS cycles,
           CASE WHEN bool_or(harness.stateful) THEN sum(duration_time) / sum(operations) ELSE p50(duration_time / operations) END AS nanoseconds
    FROM diagnose_samples GROUP BY experiment, config.seed, run
)
GROUP BY experiment
UNION ALL
-- One timing from each run of the program. Its error is half their range but for the extremes, 3% and the timer's step.
SELECT 'in place', middle, NULL, true, spread / 2 + 0.03 * middle + 30
FROM (
    SELECT p50(cycles_in_place) AS middle, p90(cycles_in_place) - p10(cycles_in_place) AS spread
    FROM (SELECT DISTINCT run, cycles_in_place FROM diagnose_samples WHERE experiment = 'replayed')
)
WHERE middle IS NOT NULL;

CREATE OR REPLACE TABLE diagnose_baseline AS
SELECT name, latency, throughput, latency_ns, instructions, instructions / latency AS ipc, topdown, source, inputs, in_place
FROM (
    SELECT max(name) AS name, avg(instructions / operations) AS instructions, max(counter) AS source, max(inputs) AS inputs,
           topdown(sum(topdown_retiring), sum(topdown_bad_spec), sum(topdown_fe_bound), sum(topdown_be_bound)) AS topdown
    FROM diagnose_samples
), (
    SELECT max(cycles) FILTER (WHERE experiment = 'counted') AS latency,
           max(cycles) FILTER (WHERE experiment = 'throughput predictable') AS throughput,
           max(nanoseconds) FILTER (WHERE experiment = 'counted') AS latency_ns,
           max(cycles) FILTER (WHERE experiment = 'in place') AS in_place
    FROM diagnose_experiments
);

-- Without a real call, an effect is a sensitivity: from the best case to the worst.
CREATE OR REPLACE TABLE diagnose_sensitivities AS
WITH hot AS (FROM diagnose_experiments WHERE experiment = 'hot cache'),
cold AS (FROM diagnose_experiments WHERE experiment = 'cold cache'),
latency AS (FROM diagnose_experiments WHERE experiment = 'latency predictable'),
throughput AS (FROM diagnose_experiments WHERE experiment = 'throughput predictable'),
branches AS (
    SELECT random.cycles - steady.cycles AS effect, sqrt(power(random.error, 2) + power(steady.error, 2)) AS uncertainty,
           'its inputs in a random order, against in turn' AS finding
    FROM diagnose_experiments steady JOIN diagnose_experiments random ON random.experiment = replace(steady.experiment, ' pre', ' unpre'), diagnose_baseline
    WHERE steady.experiment LIKE '% predictable' AND (inputs LIKE '%}, {%' OR inputs ~ '^\{.*\[[^]]*,')
    UNION ALL
    -- What repeating one call saves, beyond all that cache misses could cost, is branches on the function's own state.
    SELECT latency.cycles - greatest(cold.cycles, hot.cycles), sqrt(power(latency.error, 2) + power(cold.error, 2)),
           'at least this, from branches on state that it changes itself'
    FROM latency, hot, cold WHERE latency.cycles - latency.error > greatest(cold.cycles + cold.error, hot.cycles + hot.error)
)
SELECT 'dependency' AS axis,
       -- A fence cannot show less than a bare call, about 12 cycles.
       least(latency.cycles, hot.cycles) - greatest(least(throughput.cycles, instructions / 4), CASE WHEN latency.fenced THEN 12 ELSE 0 END) AS effect,
       sqrt(power(least(latency.error, hot.error), 2) + power(throughput.error, 2)) AS uncertainty,
       CASE WHEN instructions IS NULL THEN 'latency against throughput; a chain too long to overlap would not show'
            WHEN throughput.cycles <= instructions / 4 THEN 'latency against throughput: one call waits on its own results'
            ELSE 'latency against 4 instructions a cycle: a long chain, or one busy unit such as the divider' END AS finding
FROM latency, throughput, hot, diagnose_baseline
UNION ALL (SELECT 'branch', * FROM branches ORDER BY effect - uncertainty DESC LIMIT 1)
UNION ALL SELECT 'branch', NULL, NULL, 'not measured: it has only one input. Give several, or a real call'
FROM (SELECT count(*) AS found FROM branches), hot WHERE found = 0
UNION ALL SELECT 'data cache', cold.cycles - hot.cycles, sqrt(power(cold.error, 2) + power(hot.error, 2)),
                 'its data in memory, against in L1; data that outgrows the caches is cold in both'
FROM hot, cold
UNION ALL SELECT 'TLB', tlb.cycles - hot.cycles, sqrt(power(tlb.error, 2) + power(hot.error, 2)), 'its pages out of the TLB, against in it'
FROM hot, diagnose_experiments tlb WHERE tlb.experiment = 'cold TLB'
UNION ALL SELECT 'alignment', max(cycles) - min(cycles), sqrt(2) * max(error),
                 'throughput ' || last_value(experiment ORDER BY cycles) || ', against ' || first_value(experiment ORDER BY cycles)
FROM diagnose_experiments WHERE experiment LIKE 'aligned%' HAVING count(*) > 0;

-- With a real call, an effect is what the call loses in its program. The gap is its cost there less its cost when replayed,
-- hot and trained. An axis explains at most what it costs when wholly cold, and at least what the others together cannot.
CREATE OR REPLACE TABLE diagnose_losses AS
WITH hot AS (FROM diagnose_experiments WHERE experiment = 'replayed'),
gap AS (
    SELECT there.cycles - hot.cycles AS gap, sqrt(power(there.error, 2) + power(hot.error, 2)) AS noise
    FROM hot LEFT JOIN diagnose_experiments there ON there.experiment = 'in place'
),
worst_cases AS (
    SELECT cold.experiment AS axis, greatest(cold.cycles - hot.cycles, 0) AS worst, sqrt(power(cold.error, 2) + power(hot.error, 2)) AS error
    FROM hot, diagnose_experiments cold WHERE cold.experiment IN ('data cache', 'TLB', 'instruction cache', 'branch')
),
bounds AS (
    SELECT axis, gap, noise, worst, error, least(gap, worst) AS most, least(gap - (sum(worst) OVER () - worst), worst) AS fewest
    FROM worst_cases, gap
),
judged AS (SELECT *, gap > noise AS has_gap, fewest > greatest(noise, error) AS is_proven FROM bounds)
SELECT axis,
       CASE WHEN is_proven THEN (most + fewest) / 2 END AS effect,
       CASE WHEN is_proven THEN (most - fewest) / 2 + greatest(noise, error) END AS uncertainty,
       CASE WHEN gap IS NULL THEN 'not measured: the call could not be timed in its program'
            WHEN NOT has_gap THEN 'no measurable effect: the call is as quick in its program as when replayed'
            WHEN is_proven THEN 'explains ' || round(100 * fewest / gap)::bigint || '% to ' || round(100 * most / gap)::bigint || '% of the gap'
            WHEN worst <= error THEN 'no measurable effect'
            ELSE 'may explain up to ' || round(100 * most / gap)::bigint || '% of the gap, or none of it' END AS finding
FROM judged
UNION ALL
SELECT string_agg(axis, ' or ' ORDER BY most DESC, abs(worst - gap)) FILTER (WHERE worst > error), least(max(gap), sum(worst)), max(noise),
       'these explain the gap between them; the experiments cannot tell in what shares'
FROM judged HAVING bool_and(has_gap) AND NOT bool_or(is_proven) AND bool_or(worst > error)
UNION ALL
SELECT 'other', max(gap) - sum(worst), max(noise) + sum(error), 'the part of the gap that no cold state explains: page faults, or other threads'
FROM judged HAVING max(gap) - sum(worst) > max(noise) + sum(error)
UNION ALL
SELECT 'dependency', hot.cycles - CASE WHEN instructions IS NOT NULL THEN greatest(instructions / 4, 12) END, hot.error,
       CASE WHEN instructions IS NULL THEN 'not measured: its instructions could not be counted'
            ELSE 'its hot cost against 4 instructions a cycle: a long chain, one busy unit, or data that outgrows L1' END
FROM hot, diagnose_baseline;

-- The baseline, for one call with hot caches and predictable inputs. latency and throughput are cycles, and so is
-- in_place: what a real call took in its program.
-- plot: none
FROM diagnose_baseline;

-- effect: the cycles that a call loses on this axis, give or take uncertainty. For a real call, that is what it loses in
-- its program. Otherwise it is from the best case to the worst, and how cold your program is remains for you to judge.
-- plot: bar x=axis y=effect y_label='cycles for each call'
WITH judged AS (
    SELECT axis, CASE WHEN latency IS NOT NULL THEN effect END AS effect, uncertainty,
           CASE WHEN latency IS NULL THEN 'not measured: it sleeps or waits, so it has no cycles' ELSE finding END AS finding
    FROM (FROM diagnose_sensitivities UNION ALL FROM diagnose_losses), diagnose_baseline
)
SELECT CASE WHEN effect > uncertainty THEN row_number() OVER (ORDER BY effect > uncertainty DESC NULLS LAST, effect DESC)::bigint END AS rank,
       axis, effect, uncertainty,
       CASE WHEN effect <= uncertainty THEN 'no measurable effect' ELSE finding END AS finding
FROM judged
UNION ALL
SELECT NULL, 'top-down', NULL, NULL, coalesce('most slots are ' || topdown.bound, 'not measured: it needs a PMU with top-down counters')
FROM diagnose_baseline
ORDER BY rank NULLS LAST, effect DESC NULLS LAST, axis;
