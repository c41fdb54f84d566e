//! Makes random secrets.

use anyhow::{Result, anyhow};
use ring::rand::{SecureRandom, SystemRandom};

pub fn random<const BYTES: usize>() -> Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    SystemRandom::new().fill(&mut bytes).map_err(|_| anyhow!("the system gives no random numbers"))?;
    Ok(bytes)
}

/// Returns 192 random bits in hex.
pub fn new() -> Result<String> {
    random::<24>().map(hex::encode)
}
