//! Internal to perfql: symbolic exploration of x86-64 code.
