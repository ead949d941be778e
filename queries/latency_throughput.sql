-- A target's latency against its throughput, in cycles.
-- $target  a function or snippet
-- $call = ''  the number of a real call to replay, from 1
-- $args = ''  the program's arguments
-- $command = ''  for a target in a library, the program that calls it
-- $data = ''  inputs of your own, such as {arg0: 'text', arg1: 4}
-- $inputs = ''  a pool, written like data; or explored
-- $setup = ''  a function of the same file that prepares its data

-- overlap: how many calls the core works on at once. Well above 1, one call is bound by its chain of dependencies.
-- A call whose input must be put back each time cannot overlap the next, so it has no throughput.
SELECT name, latency, throughput, latency / throughput AS overlap, data, inputs
FROM (
    SELECT name, data, inputs,
           max(cycles) FILTER (WHERE mode = 'latency') AS latency,
           max(cycles) FILTER (WHERE mode = 'throughput' AND method <> 'fenced') AS throughput
    FROM (
        SELECT name, data, inputs, mode, harness.method,
               CASE WHEN bool_or(harness.stateful) THEN sum(cycles) / sum(operations) ELSE p50(cycles / operations) END AS cycles
        FROM benchmark($target, mode => ['latency', 'throughput'], events => 'cycles',
            call => nullif($call::text, ''), args => split_command(nullif($args::text, '')), command => nullif($command, ''),
            data => nullif($data, ''), inputs => nullif($inputs, ''), setup => nullif($setup, ''))
        GROUP BY name, data, inputs, mode, harness.method
    )
    GROUP BY name, data, inputs
)
ORDER BY data, inputs;
