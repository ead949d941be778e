//! Internal to perfql: a safe layer over perf_event, ptrace, affinity and sysfs.
