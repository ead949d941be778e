-- A recording's flame graph, which as a page zooms and searches.
-- $data = perf.data  a perf.data file with call stacks

.plot flame SELECT event, stack, sum(period) AS period FROM samples($data) GROUP BY ALL
