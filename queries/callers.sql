-- Who calls a function, by the cost of those calls.
-- $function  its name
-- $data = perf.data  a perf.data file with call stacks

-- plot: bar x=caller y=samples series=event
SELECT event, caller_of(stack, $function) AS caller, count(*) AS samples, sum(period) AS cost
FROM samples($data) WHERE caller_of(stack, $function) IS NOT NULL
GROUP BY ALL ORDER BY event, cost DESC;
