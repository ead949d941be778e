-- The instructions of a function, with their source lines and their share of the samples.
-- $target  FILE:function, or FILE for each function that has samples
-- $data = perf.data  the recording

WITH counted AS (
    SELECT name, index, address, assembly, latency, source_file, line, source_text, samples,
           sum(samples) OVER (PARTITION BY name) AS in_function,
           line IS DISTINCT FROM lag(line) OVER (PARTITION BY name ORDER BY index) AS starts_line
    FROM analyze($target, recording => $data)
)
SELECT name,
       -- Of the function's samples. Skid often puts them on the instruction after the slow one.
       round(100 * nullif(samples, 0) / in_function, 2) AS percent,
       samples, address, assembly,
       -- Cycles, by the model.
       latency,
       regexp_replace(source_file, '.*/', '') || ':' || line AS location,
       CASE WHEN starts_line THEN source_text END AS source
FROM counted
WHERE in_function > 0
ORDER BY in_function DESC, name, index;
