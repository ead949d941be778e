//! Internal to perfql: perf.data records, process maps and unwinding, read from bytes.
