//! Random secrets.

use anyhow::{Result, anyhow};
use ring::rand::{SecureRandom, SystemRandom};

/// 192 bits, in hex.
pub fn new() -> Result<String> {
    let mut bytes = [0; 24];
    SystemRandom::new().fill(&mut bytes).map_err(|_| anyhow!("the system gives no random numbers"))?;
    Ok(hex::encode(bytes))
}
