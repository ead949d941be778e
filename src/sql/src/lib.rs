//! Internal to perfql: its SQL functions and dialect, on DataFusion.
