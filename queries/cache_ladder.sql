-- A target's latency with its data in L1, L2, L3 and memory.
-- $target = mov rax, [rdi]  a function, region or snippet
-- $call = ''  the number of a real call to replay, from 1
-- $args = ''  the program's arguments
-- $command = ''  for a target in a library, the program that calls it
-- $data = ''  inputs of your own, such as {arg0: 'text', arg1: 4}
-- $inputs = ''  a pool, written like data; or explored
-- $setup = ''  a function of the same file that prepares its data

-- extra: the cycles that the level adds to a call. in_place: what a real call took in its program.
-- plot: bar x=level y=cycles
WITH levels AS (
    SELECT config.dcache, p10, cost AS cycles, p90, in_place, call, data, inputs
    FROM summary(benchmark($target, mode => 'latency', events => 'cycles', config => {dcache: ['hot', 'warm', 'cool', 'cold']},
        call => nullif($call::text, ''), args => split_command(nullif($args::text, '')), command => nullif($command, ''),
        data => nullif($data, ''), inputs => nullif($inputs, ''), setup => nullif($setup, '')))
)
SELECT dcache, level, cycles, p10, p90, cycles - first_value(cycles) OVER (PARTITION BY call, data ORDER BY position) AS extra,
       in_place, data, inputs
FROM levels JOIN (VALUES ('hot', 'L1', 1), ('warm', 'L2', 2), ('cool', 'L3', 3), ('cold', 'memory', 4)) AS names(dcache, level, position) USING (dcache)
ORDER BY call, data, position;
