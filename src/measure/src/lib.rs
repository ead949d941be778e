//! Internal to perfql: the measurements, each a typed request in, and columns and notices out.
