-- The functions whose cost changed between two recordings by more than sampling explains.
-- $before = perf.data.old  the earlier perf.data file
-- $after = perf.data  the later one
-- $inline = false  true makes inlined calls functions too
-- live:

-- plot: bar x=symbol y=delta series=event
FROM diff(samples($before), samples($after), inline => $inline)
WHERE coalesce(ci_low > 0 OR ci_high < 0, delta <> 0) ORDER BY event, abs(delta) DESC;
