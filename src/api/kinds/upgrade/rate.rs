//! Defines the rate to which a prep's downloads are held.

use std::fmt;
use std::str::FromStr;

use crate::name::as_text;

const UNITS: [(&str, f64); 9] = [
    ("kbit", 1e3),
    ("mbit", 1e6),
    ("gbit", 1e9),
    ("kbps", 1e3),
    ("mbps", 1e6),
    ("gbps", 1e9),
    ("kb/s", 1e3),
    ("mb/s", 1e6),
    ("gb/s", 1e9),
];

/// A rate is held in kilobits a second. It is always given in bits, as links are sold.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DownloadRate(u32);

impl DownloadRate {
    pub fn bytes_per_second(self) -> u64 {
        u64::from(self.0) * 125
    }
}

impl FromStr for DownloadRate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A capital B would mean bytes, and be eight times too slow.
        let text = Some(text.trim().replace("it/s", "it")).filter(|it| !it.contains('B'));
        let text = text.unwrap_or_default().to_lowercase();
        let bits =
            |(unit, size): &(&str, f64)| Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * size);
        let bits = UNITS.iter().find_map(bits).filter(|bits| (1e5..=1e11).contains(bits));
        bits.map(|bits| Self((bits / 1e3).round() as u32))
            .ok_or("a rate is given in bits a second, from 100kbit to 100Gbit, as in 20Mbit".into())
    }
}

impl fmt::Display for DownloadRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            kbit if kbit % 1000 == 0 => write!(f, "{}Mbit", kbit / 1000),
            kbit => write!(f, "{kbit}kbit"),
        }
    }
}

as_text!(DownloadRate);

crate::schema::schemas! {
    DownloadRate: {"type": "string", "description": "Bits a second, such as 500kbit or 20Mbit"},
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_in_bits_however_it_is_spelt() {
        for text in ["1500kbit", "1.5Mbit", " 1.5 Mbit/s", "1.5Mbps", "1.5 Mb/s", "0.0015gbit"] {
            assert_eq!(text.parse::<DownloadRate>().unwrap().to_string(), "1500kbit", "{text}");
        }
        for text in ["", "20", "20M", "20MB/s", "20MBps", "0Mbit", "-1Mbit", "nanMbit", "1e9Gbit"] {
            assert!(text.parse::<DownloadRate>().is_err(), "{text}");
        }
    }
}
