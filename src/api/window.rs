//! Parses weekly maintenance windows, and finds the times at which work fits into them.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use jiff::tz::{TimeZone, TimeZoneDatabase};
use jiff::{SignedDuration, Timestamp};

use crate::name::as_text;

const DAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
const DAY: u16 = 24 * 60;
const FORM: &str = "Write it as [DAYS] HH:MM-HH:MM [ZONE], such as \"Mon-Fri 22:00-04:00 Europe/Paris\"";

/// A window follows the wall clock of its zone, so a night with a change of clocks is shorter or longer.
#[derive(Debug, Clone)]
pub struct Window {
    /// The window opens on these days. Monday comes first.
    days: [bool; 7],
    /// Both times are minutes after midnight. The window closes the next day if `until` is the lower.
    from: u16,
    until: u16,
    zone: TimeZone,
}

impl Window {
    /// Returns the openings from yesterday's until two weeks ahead, so that the next one is always whole.
    fn openings(&self, now: Timestamp) -> impl Iterator<Item = Range<Timestamp>> {
        let midnight = self.zone.to_datetime(now).start_of_day();
        let until = if self.until < self.from { self.until + DAY } else { self.until };
        (-1..15).filter_map(move |day| {
            let midnight = midnight.checked_add(SignedDuration::from_hours(24 * day)).ok()?;
            let at = |minute: u16| {
                let time = midnight.checked_add(SignedDuration::from_mins(minute.into())).ok()?;
                self.zone.to_timestamp(time).ok()
            };
            let weekday = usize::try_from(midnight.weekday().to_monday_zero_offset()).ok()?;
            self.days[weekday].then(|| Some(at(self.from)?..at(until)?))?
        })
    }
}

/// Returns the present or next times at which work that takes `needs` can start and still end inside the windows.
/// Windows that touch count as one. There are no such times if every window is too short.
pub fn next_starts(windows: &[Window], now: Timestamp, needs: Duration) -> Option<Range<Timestamp>> {
    let mut openings: Vec<Range<Timestamp>> = windows.iter().flat_map(|it| it.openings(now)).collect();
    openings.sort_by_key(|opening| opening.start);
    openings.dedup_by(|next, open| {
        let touches = next.start <= open.end;
        if touches {
            open.end = open.end.max(next.end);
        }
        touches
    });
    let starts = openings.into_iter().filter_map(|open| Some(open.start..open.end.checked_sub(needs).ok()?));
    starts.into_iter().find(|starts| starts.start.max(now) < starts.end)
}

fn parse_day(text: &str) -> Result<usize, String> {
    let is_it = |day: &&str| text.len() >= 3 && day.to_lowercase().starts_with(&text.to_lowercase());
    DAYS.iter().position(is_it).ok_or(format!("{text:?} is not a day of the week"))
}

fn parse_days(text: &str) -> Result<[bool; 7], String> {
    let mut days = [text.is_empty() || text.eq_ignore_ascii_case("daily"); 7];
    for part in text.split([',', ' ']).filter(|part| !part.is_empty() && !part.eq_ignore_ascii_case("daily"))
    {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last) = (parse_day(first)?, parse_day(last)?);
        (0..=(last + 7 - first) % 7).for_each(|step| days[(first + step) % 7] = true);
    }
    Ok(days)
}

fn parse_time(text: &str) -> Result<u16, String> {
    let minute = text.split_once(':').filter(|(_, minute)| minute.len() == 2).and_then(|(hour, minute)| {
        let (hour, minute) = (hour.parse::<u8>().ok()?, minute.parse::<u8>().ok().filter(|it| *it < 60)?);
        Some(u16::from(hour) * 60 + u16::from(minute))
    });
    minute.filter(|minute| *minute <= DAY).ok_or(format!("{text:?} is not a time from 00:00 to 24:00"))
}

fn parse(text: &str) -> Result<Window, String> {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ").replace('–', "-").replace(" - ", "-");
    let words: Vec<&str> = text.split(' ').collect();
    let at = words.iter().position(|word| word.contains(':')).ok_or("it has no times")?;
    let (from, until) = words[at].split_once('-').ok_or("it has no closing time")?;
    let (from, until) = (parse_time(from)?, parse_time(until)?);
    if from == until || from == DAY {
        return Err("it is never open; a whole day is 00:00-24:00".into());
    }
    let zone = match words[at + 1..] {
        [] => TimeZone::UTC,
        // A stored window must also open on a coordinator whose own database is older.
        [name] => TimeZone::get(name)
            .or_else(|_| TimeZoneDatabase::bundled().get(name))
            .ok()
            .filter(|zone| zone.iana_name().is_some())
            .ok_or(format!("{name:?} is not an IANA time zone"))?,
        _ => return Err("it has more than one word after the times".into()),
    };
    Ok(Window { days: parse_days(&words[..at].join(" "))?, from, until, zone })
}

impl FromStr for Window {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(text).map_err(|cause| format!("{text:?} is not a window: {cause}. {FORM}"))
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let open: Vec<usize> = (0..7).filter(|day| self.days[*day]).collect();
        let name = |day: usize| &DAYS[day][..3];
        let runs = open.chunk_by(|day, next| day + 1 == *next).map(|run| match run {
            [first, _, .., last] => format!("{}-{}", name(*first), name(*last)),
            _ => run.iter().map(|day| name(*day)).collect::<Vec<_>>().join(","),
        });
        let time = |minute: u16| format!("{:02}:{:02}", minute / 60, minute % 60);
        let (days, zone) = (runs.collect::<Vec<_>>().join(","), self.zone.iana_name().unwrap_or("UTC"));
        write!(f, "{days} {}-{} {zone}", time(self.from), time(self.until))
    }
}

impl PartialEq for Window {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

as_text!(Window);

crate::schema::schemas! {
    Window: {"type": "string", "examples": ["Mon-Fri 22:00-04:00 Europe/Paris"]},
}

#[cfg(test)]
mod tests {
    use super::*;

    fn starts(windows: &[&str], now: &str, minutes: u64) -> Option<String> {
        let windows: Vec<Window> = windows.iter().map(|text| text.parse().unwrap()).collect();
        next_starts(&windows, now.parse().unwrap(), Duration::from_mins(minutes))
            .map(|starts| format!("{} {}", starts.start.strftime("%F %R"), starts.end.strftime("%F %R")))
    }

    #[test]
    fn windows_read_as_people_type_them_and_print_in_one_form() {
        for (typed, shown) in [
            ("mon-fri 22:00-4:00 europe/paris", "Mon-Fri 22:00-04:00 Europe/Paris"),
            ("Saturday, Sunday  00:00 - 24:00", "Sat,Sun 00:00-24:00 UTC"),
            ("Fri-Mon 01:00–02:30", "Mon,Fri-Sun 01:00-02:30 UTC"),
            ("daily 22:00-00:00", "Mon-Sun 22:00-00:00 UTC"),
            ("02:00-03:00 Asia/Kolkata", "Mon-Sun 02:00-03:00 Asia/Kolkata"),
        ] {
            assert_eq!(typed.parse::<Window>().unwrap().to_string(), shown);
            assert_eq!(shown.parse::<Window>().unwrap().to_string(), shown);
        }
        for (typed, cause) in [
            ("Sat", "no times"),
            ("Sat 02:00", "no closing time"),
            ("Sat 02:00-02:00", "never open"),
            ("Sat 02:00-25:00", "not a time"),
            ("Sat 02:0-03:00", "not a time"),
            ("Caturday 02:00-03:00", "not a day"),
            ("Sat 02:00-03:00 Mars/Olympus", "not an IANA"),
            ("Sat 02:00-03:00 Etc/Unknown", "not an IANA"),
        ] {
            assert!(typed.parse::<Window>().unwrap_err().contains(cause), "{typed}");
        }
    }

    #[test]
    fn a_window_that_crosses_midnight_belongs_to_the_day_on_which_it_opens() {
        let friday_night = ["Fri 22:00-04:00 America/New_York"];
        let open = Some("2026-01-03 03:00 2026-01-03 08:30".into());
        assert_eq!(starts(&friday_night, "2026-01-03T08:00Z", 30), open);
        assert_eq!(
            starts(&friday_night, "2026-01-03T08:30Z", 30).unwrap(),
            "2026-01-10 03:00 2026-01-10 08:30"
        );
    }

    #[test]
    fn a_night_that_loses_an_hour_may_be_too_short() {
        let window = ["Sun 01:00-04:00 Europe/Paris"];
        assert_eq!(starts(&window, "2026-03-28T12:00Z", 60).unwrap(), "2026-03-29 00:00 2026-03-29 01:00");
        assert_eq!(starts(&window, "2026-03-28T12:00Z", 150).unwrap(), "2026-04-04 23:00 2026-04-04 23:30");
    }

    #[test]
    fn windows_that_touch_are_one_and_a_step_may_fit_none() {
        let weekend = ["Sat 22:00-24:00", "Sun 00:00-01:00"];
        assert_eq!(starts(&weekend, "2026-01-01T00:00Z", 150).unwrap(), "2026-01-03 22:00 2026-01-03 22:30");
        assert_eq!(starts(&weekend, "2026-01-01T00:00Z", 180), None);
    }
}
