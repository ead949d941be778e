-- What a function loses when its inputs, one for each of its paths, come in a random order.
-- $target  a function or region with branches, such as a.out:fizz_buzz

-- penalty: cycles for each call. With no inputs, it has one path and there is nothing to mispredict.
SELECT mode, predictable, unpredictable, unpredictable - predictable AS penalty, inputs
FROM (
    SELECT mode, inputs,
           p50(cycles / operations) FILTER (WHERE config.branch = 'predictable') AS predictable,
           p50(cycles / operations) FILTER (WHERE config.branch = 'unpredictable') AS unpredictable
    FROM benchmark($target, config => {branch: ['predictable', 'unpredictable']})
    GROUP BY mode, inputs
)
ORDER BY mode;
