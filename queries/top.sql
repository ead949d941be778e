-- The hottest functions right now, of a process, a command or the whole machine: the job of perf top.
-- $pid = ''  a running process, or several with commas; their children are observed too
-- $command = ''  or what to run. With neither, it observes the whole machine
-- $stdin = ''  a file for the command's standard input
-- $interval = 2s  the time that each refresh covers
-- $count = 0  how many refreshes to make; 0 goes on until Ctrl-C, or until the process ends
-- $rows = 50  the most functions in each; 0 is all
-- $events = ''  what to sample; by default cycles, or else cpu-clock
-- $frequency = 4000  samples a second for each running thread

-- A view runs nothing until it is read.
CREATE OR REPLACE VIEW live_samples AS
SELECT time, period, symbol, dso, event
FROM sampling(nullif($command::text, ''), stdin => nullif($stdin::text, ''),
    pid => string_split(nullif($pid::text, ''), ',')::BIGINT[], children => true, all_cpus => $command::text || $pid::text = '',
    events => nullif($events, ''), frequency => $frequency, name_timeout => '150ms');

.top interval=$interval count=$count rows=$rows FROM live_samples
