//! Reads a trace: `a ID BYTES`, `f ID`, `s` for the start of a step, and `#` comments.

use std::collections::HashMap;
use std::fmt;

/// Buffers are numbered from 0 in the order of their allocation, whatever their IDs were.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Allocate { bytes: usize },
    Free { buffer: usize },
    Step,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Trace {
    /// Each event, with its line.
    pub events: Vec<(usize, Event)>,
    /// The most requested bytes that are live at once.
    pub peak_live: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed {
    pub line: usize,
    pub problem: String,
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.problem)
    }
}

struct Live {
    buffer: usize,
    bytes: usize,
    line: usize,
}

#[derive(Default)]
struct Reader {
    trace: Trace,
    live: HashMap<u64, Live>,
    live_bytes: usize,
    buffers: usize,
}

impl Trace {
    pub fn parse(file: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::default();
        let text = decode(file).replace("\r\n", "\n");
        for (line, text) in (1..).zip(text.split(['\n', '\r'])) {
            // Files that were joined have a byte-order mark each.
            let text = text.trim_start_matches('\u{feff}');
            let words: Vec<_> = text.split('#').next().unwrap_or("").split_whitespace().collect();
            if !words.is_empty() {
                let event =
                    reader.read(line, &words).map_err(|problem| Malformed { line, problem })?;
                reader.trace.events.push((line, event));
            }
        }
        Ok(reader.trace)
    }
}

/// UTF-8, or UTF-16 with a byte-order mark as PowerShell writes it. Comments may hold any bytes.
fn decode(file: &[u8]) -> String {
    let unit = match file {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(file).into_owned(),
    };
    let units: Vec<_> = file.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16_lossy(&units)
}

impl Reader {
    fn read(&mut self, line: usize, words: &[&str]) -> Result<Event, String> {
        match *words {
            ["a", id, bytes] => {
                let (id, bytes) = (number(id, "an ID")?, number(bytes, "a size in bytes")?);
                let live = Live { buffer: self.buffers, bytes, line };
                if let Some(earlier) = self.live.insert(id, live) {
                    return Err(format!("ID {id} is still live from line {}", earlier.line));
                }
                self.buffers += 1;
                self.live_bytes =
                    self.live_bytes.checked_add(bytes).ok_or("the live bytes overflow")?;
                self.trace.peak_live = self.trace.peak_live.max(self.live_bytes);
                Ok(Event::Allocate { bytes })
            }
            ["f", id] => {
                let id = number(id, "an ID")?;
                let live = self.live.remove(&id).ok_or_else(|| format!("ID {id} is not live"))?;
                self.live_bytes -= live.bytes;
                Ok(Event::Free { buffer: live.buffer })
            }
            ["s"] => Ok(Event::Step),
            _ => Err(format!(
                "expected `a ID BYTES`, `f ID` or `s`, found {}",
                excerpt(&words.join(" "))
            )),
        }
    }
}

fn number<T: std::str::FromStr>(word: &str, what: &str) -> Result<T, String> {
    word.parse()
        .map_err(|_| format!("{} is not {what}: use plain digits, below 2^64", excerpt(word)))
}

fn excerpt(text: &str) -> String {
    format!("{:?}", text.chars().take(60).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::Event::{Allocate, Free, Step};
    use super::*;

    fn events(file: &[u8]) -> Vec<Event> {
        Trace::parse(file).unwrap().events.into_iter().map(|(_, event)| event).collect()
    }

    #[test]
    fn the_ways_of_saving_a_file_read_the_same() {
        let plain = "s\na 7 100\na 9 0\nf 7\na 7 30\nf 7";
        let [small, none, again] = [100, 0, 30].map(|bytes| Allocate { bytes });
        let expected = [Step, small, none, Free { buffer: 0 }, again, Free { buffer: 2 }];
        let utf16 = |bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
            format!("\u{feff}{plain}").encode_utf16().flat_map(bytes).collect()
        };
        for file in [
            plain.into(),
            format!("\u{feff}# title\r\n\r\n{}\r\n", plain.replace('\n', "\r\n")).into_bytes(),
            plain.replace('\n', "\r").into_bytes(),
            plain.replace('\n', " # note\n\n\t").replace(' ', " \t").into_bytes(),
            [b"# caf\xe9\n", plain.as_bytes()].concat(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ] {
            assert_eq!(events(&file), expected, "{}", String::from_utf8_lossy(&file));
            assert_eq!(Trace::parse(&file).unwrap().peak_live, 100);
        }
    }

    #[test]
    fn a_malformed_trace_gets_its_line_and_the_cause() {
        for (bad, cause) in [
            ("x 1 2", "expected `a ID BYTES`"),
            ("a 2", "expected `a ID BYTES`"),
            ("f 1 8", "expected `a ID BYTES`"),
            ("a 2 1,024", "\"1,024\" is not a size"),
            ("a 2 -1", "\"-1\" is not a size"),
            ("a 2 99999999999999999999", "below 2^64"),
            ("a 2 18446744073709551615", "overflow"),
            ("a 1 8", "still live from line 2"),
            ("f 2", "ID 2 is not live"),
        ] {
            let file = format!("# title\r\na 1 8\r\n\r\n{bad}\r\ns\r\n");
            let message = Trace::parse(file.as_bytes()).unwrap_err().to_string();
            assert!(message.starts_with("line 4: ") && message.contains(cause), "{message}");
        }
    }
}
