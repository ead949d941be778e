//! The token, and the files of TLS.

use std::path::{Path, PathBuf};

use http::HeaderValue;

const VARIABLE: &str = "PERFQL_TOKEN";

/// There is no flag for the token itself, since other users can read a command line.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct TokenOptions {
    /// A file with the token that workers ask for; by default it is $PERFQL_TOKEN
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl TokenOptions {
    /// The value of the `authorization` header.
    pub(crate) fn header(&self) -> Result<Option<HeaderValue>, String> {
        let token = match &self.token_file {
            Some(path) => read(path)?,
            None => std::env::var_os(VARIABLE).unwrap_or_default().into_encoded_bytes(),
        };
        match (token.trim_ascii(), &self.token_file) {
            ([], Some(path)) => Err(format!("{} holds no token", path.display())),
            ([], None) => Ok(None),
            (token, _) if token.iter().all(u8::is_ascii_graphic) => {
                let mut header = HeaderValue::from_bytes(&[b"Bearer ", token].concat()).map_err(|e| e.to_string())?;
                header.set_sensitive(true);
                Ok(Some(header))
            }
            _ => Err("a token must be one word of ASCII; `openssl rand -hex 32` makes one".into()),
        }
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>, String> {
    std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}
