//! The binary behind a row of samples, for reading its code.

use std::path::Path;
use std::sync::Arc;

use super::{Binary, Names};

impl Names {
    /// The build with this id, wherever it is kept. Without an id it is whatever file is at the path now.
    pub fn sampled_binary(&self, path: &str, build_id: Option<&str>) -> Option<Arc<Binary>> {
        match build_id {
            Some(build_id) => self.build(build_id, path),
            None => Binary::open(Path::new(path), Path::new(path), self.places.clone()).ok().map(Arc::new),
        }
    }
}
