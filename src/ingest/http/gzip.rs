//! A compressed body is measured before it is expanded, so that its memory is counted first.

use std::io::{self, Read};

use flate2::bufread::MultiGzDecoder;

use super::reply::Failure;

fn damaged(error: io::Error) -> Failure {
    Failure::bad(format!("Content-Encoding says gzip, but the body is not: {error}"))
}

/// `None` if that is over `limit`.
pub fn expanded_size(body: &[u8], limit: usize) -> Result<Option<usize>, Failure> {
    let mut plain = MultiGzDecoder::new(body).take(limit as u64 + 1);
    let size = io::copy(&mut plain, &mut io::sink()).map_err(damaged)? as usize;
    Ok(Some(size).filter(|&size| size <= limit))
}

pub fn expand(body: &[u8], size: usize) -> Result<Vec<u8>, Failure> {
    let mut plain = vec![0; size];
    MultiGzDecoder::new(body).read_exact(&mut plain).map_err(damaged)?;
    Ok(plain)
}
