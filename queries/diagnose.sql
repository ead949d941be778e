-- What a function's time depends on, with the causes ranked by their measured effect.
-- $target  a function, region or snippet, such as a.out:fizz_buzz
-- $arg0 = ''  integers for its first argument, such as 1,3,5; by default one input for each path
-- $setup = ''  a function of the same file that prepares its data

-- Each experiment changes one thing. Each is made twice, by its two seeds, so that a busy spell shows in its error.
-- restore replays one call again and again, which takes away the cost of state that the function itself moves on.
-- Making something cold also wipes the history of branches, so those experiments mispredict on both sides.
CREATE OR REPLACE TABLE diagnose_samples AS
SELECT 'counted' AS experiment, source.cycles AS counter, * EXCLUDE source
FROM benchmark($target, mode => 'latency', events => 'cycles,duration_time,instructions',
    inputs => CASE WHEN $arg0::text <> '' THEN {arg0: string_to_array($arg0::text, ',')::bigint[]} END, setup => nullif($setup, ''))
UNION ALL BY NAME
SELECT mode || ' ' || config.branch AS experiment, * EXCLUDE source FROM benchmark($target, events => 'cycles', samples => 20, runs => 5,
    config => {seed: [1, 2], branch: ['predictable', 'unpredictable']},
    inputs => CASE WHEN $arg0::text <> '' THEN {arg0: string_to_array($arg0::text, ',')::bigint[]} END, setup => nullif($setup, ''))
UNION ALL BY NAME
SELECT config.dcache || ' cache' AS experiment, * EXCLUDE source FROM benchmark($target, mode => 'latency', events => 'cycles', samples => 20, runs => 5,
    config => {seed: [1, 2], branch: 'unpredictable', dcache: ['hot', 'cold']}, restore => true,
    inputs => CASE WHEN $arg0::text <> '' THEN {arg0: string_to_array($arg0::text, ',')::bigint[]} END, setup => nullif($setup, ''))
UNION ALL BY NAME
SELECT 'cold TLB' AS experiment, * EXCLUDE source FROM benchmark($target, mode => 'latency', events => 'cycles', samples => 20, runs => 5,
    config => {seed: [1, 2], branch: 'unpredictable', dtlb: 'cold'}, restore => true,
    inputs => CASE WHEN $arg0::text <> '' THEN {arg0: string_to_array($arg0::text, ',')::bigint[]} END, setup => nullif($setup, ''))
UNION ALL BY NAME
SELECT 'aligned to ' || config.code AS experiment, * EXCLUDE source FROM benchmark($target, mode => 'throughput', events => 'cycles', samples => 20, runs => 5,
    config => {seed: [1, 2], code: [8, 16, 32, 64]},
    inputs => CASE WHEN $arg0::text <> '' THEN {arg0: string_to_array($arg0::text, ',')::bigint[]} END, setup => nullif($setup, ''))
UNION ALL BY NAME
SELECT 'top-down' AS experiment, * EXCLUDE source FROM benchmark($target, mode => 'throughput', samples => 10, runs => 2,
    events => CASE WHEN can_count('topdown-*') THEN 'topdown-*' ELSE 'duration_time' END,
    inputs => CASE WHEN $arg0::text <> '' THEN {arg0: string_to_array($arg0::text, ',')::bigint[]} END, setup => nullif($setup, ''))
UNION ALL BY NAME
SELECT 0.0 AS topdown_retiring, 0.0 AS topdown_bad_spec, 0.0 AS topdown_fe_bound, 0.0 AS topdown_be_bound WHERE false;

-- error: the 95% interval across processes, half the gap between the repeats, 2% for drift, a fence's 3 cycles,
-- and the 12 that making something cold may cost a function that touches nothing.
CREATE OR REPLACE TABLE diagnose_experiments AS
SELECT experiment, p50(cycles) AS cycles, bool_or(fenced) AS fenced,
       2.3 * stddev(cycles) / sqrt(count(*))
       + coalesce(abs(p50(cycles) FILTER (WHERE seed = 1) - p50(cycles) FILTER (WHERE seed = 2)) / 2, 0)
       + 0.02 * p50(cycles) + CASE WHEN bool_or(fenced) THEN 3 ELSE 0 END + CASE WHEN experiment LIKE 'cold%' THEN 12 ELSE 0 END AS error
FROM (SELECT experiment, config.seed, run, harness.method = 'fenced' AS fenced, p50(cycles / operations) AS cycles FROM diagnose_samples GROUP BY ALL)
GROUP BY experiment;

CREATE OR REPLACE TABLE diagnose_baseline AS
SELECT max(name) AS name,
       p50(cycles / operations) FILTER (WHERE experiment = 'counted') AS latency,
       p50(cycles / operations) FILTER (WHERE experiment = 'throughput predictable') AS throughput,
       p50(duration_time / operations) FILTER (WHERE experiment = 'counted') AS latency_ns,
       avg(instructions / operations) AS instructions,
       avg(instructions / operations) / p50(cycles / operations) FILTER (WHERE experiment = 'counted') AS ipc,
       topdown(sum(topdown_retiring), sum(topdown_bad_spec), sum(topdown_fe_bound), sum(topdown_be_bound)) AS topdown,
       max(counter) AS source, max(inputs) AS inputs
FROM diagnose_samples;

-- The baseline, for one call with hot caches and predictable inputs. latency and throughput are cycles.
-- plot: none
FROM diagnose_baseline;

-- effect: the cycles that a call loses on this axis, from its best case to its worst, give or take uncertainty.
-- It says what the function is sensitive to. How cold or random things are in your program is for you to judge.
-- plot: bar x=axis y=effect y_label='cycles for each call'
WITH hot AS (FROM diagnose_experiments WHERE experiment = 'hot cache'),
cold AS (FROM diagnose_experiments WHERE experiment = 'cold cache'),
latency AS (FROM diagnose_experiments WHERE experiment = 'latency predictable'),
throughput AS (FROM diagnose_experiments WHERE experiment = 'throughput predictable'),
branches AS (
    SELECT random.cycles - steady.cycles AS effect, sqrt(power(random.error, 2) + power(steady.error, 2)) AS uncertainty,
           'its inputs in a random order, against in turn' AS finding
    FROM diagnose_experiments steady JOIN diagnose_experiments random ON random.experiment = replace(steady.experiment, ' pre', ' unpre'), diagnose_baseline
    WHERE steady.experiment LIKE '% predictable' AND (inputs LIKE '%}, {%' OR $arg0::text LIKE '%,%')
    UNION ALL
    -- What replaying saves, beyond all that cache misses could cost, is branches on the function's own state.
    SELECT latency.cycles - greatest(cold.cycles, hot.cycles), sqrt(power(latency.error, 2) + power(cold.error, 2)),
           'at least this, from branches on state that it changes itself'
    FROM latency, hot, cold WHERE latency.cycles - latency.error > greatest(cold.cycles + cold.error, hot.cycles + hot.error)
),
axes AS (
    SELECT 'dependency' AS axis,
           -- A fence cannot show less than a bare call, about 12 cycles.
           least(latency.cycles, hot.cycles) - greatest(least(throughput.cycles, instructions / 4), CASE WHEN latency.fenced THEN 12 ELSE 0 END) AS effect,
           sqrt(power(least(latency.error, hot.error), 2) + power(throughput.error, 2)) AS uncertainty,
           CASE WHEN instructions IS NULL THEN 'latency against throughput; a chain too long to overlap would not show'
                WHEN throughput.cycles <= instructions / 4 THEN 'latency against throughput: one call waits on its own results'
                ELSE 'latency against 4 instructions a cycle: a long chain, or one busy unit such as the divider' END AS finding
    FROM latency, throughput, hot, diagnose_baseline
    UNION ALL (SELECT 'branch', * FROM branches ORDER BY effect - uncertainty DESC LIMIT 1)
    UNION ALL SELECT 'branch', NULL, NULL, 'not measured: it has only one input. Give several with --set arg0=1,2,3'
    FROM (SELECT count(*) AS found FROM branches) WHERE found = 0
    UNION ALL SELECT 'data cache', cold.cycles - hot.cycles, sqrt(power(cold.error, 2) + power(hot.error, 2)),
                     'its data in memory, against in L1; data that outgrows the caches is cold in both'
    FROM hot, cold
    UNION ALL SELECT 'TLB', tlb.cycles - hot.cycles, sqrt(power(tlb.error, 2) + power(hot.error, 2)), 'its pages out of the TLB, against in it'
    FROM hot, diagnose_experiments tlb WHERE tlb.experiment = 'cold TLB'
    UNION ALL SELECT 'alignment', max(cycles) - min(cycles), sqrt(2) * max(error),
                     'throughput ' || last_value(experiment ORDER BY cycles) || ', against ' || first_value(experiment ORDER BY cycles)
    FROM diagnose_experiments WHERE experiment LIKE 'aligned%'
),
judged AS (
    SELECT axis, CASE WHEN latency IS NOT NULL THEN effect END AS effect, uncertainty,
           CASE WHEN latency IS NULL THEN 'not measured: it sleeps or waits, so it has no cycles' ELSE finding END AS finding
    FROM axes, diagnose_baseline
)
SELECT CASE WHEN effect > uncertainty THEN row_number() OVER (ORDER BY effect > uncertainty DESC NULLS LAST, effect DESC)::bigint END AS rank,
       axis, effect, uncertainty,
       CASE WHEN effect <= uncertainty THEN 'no measurable effect' ELSE finding END AS finding
FROM judged
UNION ALL
SELECT NULL, 'top-down', NULL, NULL, coalesce('most slots are ' || topdown.bound, 'not measured: it needs a PMU with top-down counters')
FROM diagnose_baseline
ORDER BY rank NULLS LAST, effect DESC NULLS LAST, axis;
