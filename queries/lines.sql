-- The costliest source lines of a recording.
-- $data = perf.data  the perf.data file
-- $rows = 20  how many to show for each event
-- live:

SELECT event, round(100 * cost / everything, 2) AS percent, symbol, source_file, line
FROM (SELECT *, sum(cost) OVER (PARTITION BY event) AS everything,
             row_number() OVER (PARTITION BY event ORDER BY cost DESC) AS place
      FROM (SELECT event, symbol, source_file, line, sum(period) AS cost FROM samples($data) GROUP BY ALL))
WHERE place <= $rows ORDER BY event, place;
