-- Where a command's pipeline slots go. It needs a PMU with top-down counters.
-- $command  what to run
-- $stdin = ''  a file for the command's standard input

SELECT name, shares.*
FROM (SELECT name, topdown(topdown_retiring, topdown_bad_spec, topdown_fe_bound, topdown_be_bound) AS shares
      FROM counting($command, stdin => nullif($stdin::text, ''), events => 'topdown-*'));
