-- What a function loses when its branches cannot be predicted.
-- $target  a function or region with branches, such as a.out:fizz_buzz
-- $call = ''  the number of a real call to replay, from 1
-- $args = ''  the program's arguments
-- $command = ''  for a target in a library, the program that calls it
-- $data = ''  inputs of your own, such as {arg0: [1, 3, 5]}, whose lists make a pool
-- $inputs = ''  instead of data, explored
-- $setup = ''  a function of the same file that prepares its data

-- penalty: cycles for each call. A pool comes in a random order, so a single input has no penalty. A real call meets a
-- predictor that has forgotten it, and in_place is what it took in its program.
SELECT mode, predictable, unpredictable, unpredictable - predictable AS penalty, inputs, in_place
FROM (
    SELECT mode, inputs, max(in_place) AS in_place,
           max(cost) FILTER (WHERE config.branch = 'predictable') AS predictable,
           max(cost) FILTER (WHERE config.branch = 'unpredictable') AS unpredictable
    FROM summary(benchmark($target, events => 'cycles', config => {branch: ['predictable', 'unpredictable']},
        call => nullif($call::text, ''), args => split_command(nullif($args::text, '')), command => nullif($command, ''),
        inputs => nullif($data || $inputs, ''), setup => nullif($setup, '')))
    GROUP BY mode, inputs
)
ORDER BY mode, inputs;
