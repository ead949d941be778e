//! An interactive profile for a page: a flame graph whose frames lead to callers, callees, source and instructions.
//!
//! All the sums are made here, from every sample. The page only shows them, so its size limits how many functions it
//! has, but never changes a number.

mod collected;
mod costs;
mod data;
mod flame;
mod listings;
mod script;
mod sources;

use std::io::Write;

use arrow::array::RecordBatch;
use base64::Engine;
use collected::Collected;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use listings::Listings;

use crate::Result;

/// The most that the packed data may take, which leaves a page under 5 MB.
const MAX_DATA_BYTES: usize = 4_000_000;
/// A browser unpacks and parses this much in well under a second.
const MAX_JSON_BYTES: usize = 12_000_000;

/// Takes batches of samples, with the columns `event`, `period`, `frames`, `state` and `recording`.
#[derive(Default)]
pub struct Browser {
    collected: Collected,
}

/// What the page needs to write the SQL behind each of its views.
pub struct Queries {
    /// The statements that must run first.
    pub definitions: String,
    /// What follows FROM.
    pub samples: String,
}

impl Browser {
    /// The columns of `analyze` that [`Self::html_fragment`] reads.
    pub const INSTRUCTION_COLUMNS: &str =
        "file, build_id, name, index, address, size, assembly, mnemonic, block, callee, source_file, line";

    /// Of a longer function, the page has only the surroundings of its samples.
    pub const MAX_INSTRUCTIONS: usize = 600;

    pub fn add(&mut self, samples: &RecordBatch) -> Result<()> {
        self.collected.add(samples)
    }

    /// The arguments `top` and `recording` with which `analyze` lists the functions that are worth showing.
    pub fn functions_to_list(&self) -> Result<(usize, RecordBatch)> {
        listings::wanted(&self.collected)
    }

    /// One element of a page. `instructions` are those of [`Self::functions_to_list`], each function's in order.
    pub fn html_fragment(&self, instructions: &[RecordBatch], queries: &Queries) -> Result<String> {
        if self.collected.views.is_empty() {
            return Ok("<p>There are no samples. Sample a longer run, or at a higher frequency.</p>\n".into());
        }
        let listings = Listings::new(instructions)?;
        let profiles = costs::profiles(&self.collected, &listings);
        let mut limits = data::Limits::FULL;
        let packed = loop {
            let json = data::json(&self.collected, &profiles, &listings, queries, limits).to_string();
            let packed = pack(&json)?;
            if json.len() <= MAX_JSON_BYTES && packed.len() <= MAX_DATA_BYTES {
                break packed;
            }
            let Some(smaller) = limits.halved() else {
                fail!("these samples do not fit a page; select fewer events, or fewer processes")
            };
            limits = smaller;
        };
        Ok(format!(
            "<div class=\"perfql-browser\"><style>{}</style><noscript>This profile needs JavaScript.</noscript>\n\
             <script>{}</script></div>\n",
            include_str!("browser.css"),
            script::showing(&packed),
        ))
    }
}

fn pack(json: &str) -> Result<String> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(json.as_bytes())?;
    Ok(base64::engine::general_purpose::STANDARD.encode(encoder.finish()?))
}
