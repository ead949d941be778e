-- Who calls a function, by the cost of those calls.
-- $function  its name
-- $data = perf.data  a perf.data file with call stacks
-- $inline = false  true makes inlined calls functions too
-- live: call_graph=auto frequency=1000

-- plot: bar x=caller y=samples series=event
FROM callers(samples($data), $function, inline => $inline) ORDER BY event, cost DESC;
