-- The costliest functions of a recording, by themselves and with their callees.
-- $data = perf.data  the perf.data file
-- $rows = 20  how many to show for each event
-- $inline = false  true makes inlined calls functions too
-- live: call_graph=auto frequency=1000

-- plot: bar x=symbol y=self_percent series=event
SELECT event, round(100 * self / everything, 2) AS self_percent, round(100 * total / everything, 2) AS total_percent, dso, symbol, address
FROM (SELECT *, sum(self) OVER (PARTITION BY event) AS everything,
             row_number() OVER (PARTITION BY event ORDER BY self DESC, total DESC) AS place
      FROM functions(samples($data), inline => $inline))
WHERE place <= $rows ORDER BY event, place;
