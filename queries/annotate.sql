-- The instructions of hot functions, with their source lines and their share of the samples.
-- $target = ''  FILE:function, or FILE for each function that has samples; by default the hottest, in any binary
-- $data = perf.data  the recording
-- $event = ''  whose samples are shown; by default the one with the most
-- $functions = 3  without a target, how many to list
-- $fold = $for_people  true, as on a terminal or a page, puts the hottest blocks first and folds the cold ones
-- $cold_percent = 1  a block is cold below this share of its function's samples
-- live:

CREATE OR REPLACE VIEW annotated_samples AS SELECT event, file, build_id, address, symbol FROM $data;

CREATE OR REPLACE TABLE annotated_event AS
SELECT event FROM annotated_samples WHERE $event::text IN ('', event) GROUP BY event ORDER BY count(*) DESC, event LIMIT 1;

CREATE OR REPLACE TABLE has_event AS
SELECT assert($event::text = '' OR count(*) > 0, 'the recording has no samples of ' || $event::text) FROM annotated_event;

-- percent: of the function's samples. Skid often puts them on the instruction after the slow one. latency: cycles, by the model.
-- plot: none
WITH counted AS (
    SELECT name, index, block, address, assembly, latency, source_file, line, source_text, samples,
           sum(samples) OVER (PARTITION BY name) AS in_function, sum(samples) OVER (PARTITION BY name, block) AS in_block
    FROM analyze(nullif($target, ''), top => CASE WHEN $target = '' THEN $functions END,
        recording => (FROM annotated_samples WHERE event = (FROM annotated_event)))
), judged AS (
    -- However flat a function's profile is, its hottest block is shown.
    SELECT *, $fold AND 100 * in_block < $cold_percent * in_function AND in_block < max(in_block) OVER (PARTITION BY name) AS is_cold
    FROM counted WHERE in_function > 0
), edges AS (
    SELECT *, is_cold AND NOT coalesce(lag(is_cold) OVER listing, false) AS starts_fold,
           line IS DISTINCT FROM lag(line) OVER listing OR coalesce(lag(is_cold) OVER listing, false) AS starts_line
    FROM judged WINDOW listing AS (PARTITION BY name ORDER BY index)
), numbered AS (
    -- A stretch is a run of hot blocks. The cold instructions after it go with it, and those before the first are stretch 0.
    SELECT *, count_if(starts_fold) OVER (PARTITION BY name ORDER BY index) + if(is_cold, 0, 1) AS stretch FROM edges
), lines AS (
    SELECT name, in_function, stretch, index, samples, in_block AS heat, address, assembly, latency,
           regexp_replace(source_file, '.*/', '') || ':' || line AS location, CASE WHEN starts_line THEN source_text END AS source
    FROM numbered WHERE NOT is_cold
    UNION ALL
    SELECT name, in_function, stretch, min(index), sum(samples), 0, first_value(address ORDER BY index),
           '⋯ ' || count(*) || ' cold', NULL, NULL, NULL
    FROM numbered WHERE is_cold GROUP BY name, in_function, stretch
)
SELECT name, round(100 * nullif(samples, 0) / in_function, 2) AS percent, samples, address, assembly, latency, location, source, event
FROM annotated_event, (SELECT *, max(heat) OVER (PARTITION BY name, stretch) AS hottest, min(index) OVER (PARTITION BY name, stretch) AS first FROM lines)
ORDER BY in_function DESC, name, hottest DESC, first, index;
