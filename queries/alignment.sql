-- A target's throughput with its first instruction at each alignment.
-- $target  a function, region or snippet
-- $call = ''  the number of a real call to replay, from 1
-- $args = ''  the program's arguments
-- $command = ''  for a target in a library, the program that calls it
-- $data = ''  inputs of your own, such as {arg0: 'text', arg1: 4}
-- $inputs = ''  a pool, written like data; or explored
-- $setup = ''  a function of the same file that prepares its data

-- alignment: the code starts at a multiple of this, and not of twice this. slowdown: against the best.
-- plot: bar x=alignment y=cycles
SELECT config.code AS alignment, cost AS cycles, p10, p90, cost / min(cost) OVER (PARTITION BY call, data) - 1 AS slowdown, data, inputs
FROM summary(benchmark($target, mode => 'throughput', events => 'cycles', config => {code: [1, 2, 4, 8, 16, 32, 64]},
    call => nullif($call::text, ''), args => split_command(nullif($args::text, '')), command => nullif($command, ''),
    data => nullif($data, ''), inputs => nullif($inputs, ''), setup => nullif($setup, '')))
ORDER BY call, data, alignment;
