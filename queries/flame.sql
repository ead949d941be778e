-- A recording's flame graph, which as a page zooms and searches.
-- $data = perf.data  a perf.data file with call stacks
-- $inline = false  true makes inlined calls functions too
-- live: call_graph=auto frequency=1000

.plot flame SELECT event, CASE WHEN $inline THEN stack_of(frames) ELSE stack END AS stack, sum(period) AS period FROM samples($data) GROUP BY 1, 2
