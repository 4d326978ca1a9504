//! Durations, sizes and choices as people type them.

use std::time::Duration;

use bytesize::ByteSize;

use crate::rules::Rule;

pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if !text.is_empty() && text.chars().all(|c| c.is_ascii_digit() || c == '.') {
        return Err(format!("{text} has no unit; write {text}s, {text}m, {text}h or {text}d"));
    }
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(format!(
            "the M in {text:?} could be minutes or months; write m for minutes, or use days"
        ));
    }
    humantime::parse_duration(&text.to_lowercase().replace(char::is_whitespace, " "))
        .map_err(|_| format!("{text:?} is not a duration such as 500ms, 10m, 1h 30m or 7d"))
}

pub fn window(text: &str) -> Result<Duration, String> {
    match duration(text)? {
        window if window < Duration::from_millis(1) => Err("a window must be at least 1ms".to_owned()),
        window if window > Rule::WINDOW_MAX => Err("a window can be at most 365d".to_owned()),
        window => Ok(window),
    }
}

pub fn size(text: &str) -> Result<usize, String> {
    let bytes = text
        .trim()
        .parse::<ByteSize>()
        .map_err(|_| format!("{text:?} is not a size such as 512MB or 4GiB"))?;
    usize::try_from(bytes.0).ok().filter(|_| bytes <= ByteSize::pib(1)).ok_or(format!("{text} is too large"))
}

pub fn memory(text: &str) -> Result<usize, String> {
    match size(text)? {
        bytes if bytes < 1 << 20 => {
            Err(format!("{text} is {bytes} bytes, and the window needs at least 1MiB"))
        }
        bytes => Ok(bytes),
    }
}

pub fn size_or_off(text: &str) -> Result<Option<u64>, String> {
    if text.eq_ignore_ascii_case("off") { Ok(None) } else { memory(text).map(|bytes| Some(bytes as u64)) }
}

pub fn count(text: &str) -> Result<usize, String> {
    let count = text.replace('_', "").parse::<u32>().ok().filter(|&count| count > 0);
    count.map(|count| count as usize).ok_or(format!("{text:?} is not a whole number from 1 to {}", u32::MAX))
}

pub fn boolean(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("{text:?} is neither true nor false")),
    }
}

/// A parser for one of `all`, by its label in any case.
pub fn choice<T: Copy>(all: &[T], label: fn(T) -> &'static str) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        let labels = all.iter().map(|&choice| label(choice));
        all.iter().copied().find(|&choice| label(choice).eq_ignore_ascii_case(text)).ok_or_else(|| {
            let hint = nearest(text, labels.clone()).map(|likely| format!("; did you mean `{likely}`?"));
            format!(
                "{text:?} is not one of {}{}",
                Vec::from_iter(labels).join(", "),
                hint.unwrap_or_default()
            )
        })
    }
}

/// The known word that `typed` is most likely a slip for.
pub fn nearest<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_ascii_lowercase();
    let scored = known.map(|word| (strsim::jaro_winkler(&typed, word), word));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, word)| word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, seconds) in [
            ("10m", 600),
            ("1h 30m", 5400),
            ("1h30m", 5400),
            ("1.5h", 5400),
            (" 7d ", 604_800),
            ("24H", 86_400),
            ("10 Minutes", 600),
            ("10\u{a0}min", 600),
        ] {
            assert_eq!(window(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
    }

    #[test]
    fn a_window_is_never_guessed() {
        for (text, cause) in [
            ("600", "no unit"),
            ("0", "no unit"),
            ("10M", "minutes or months"),
            ("1h 30", "not a duration"),
            ("-5m", "not a duration"),
            ("1,5h", "not a duration"),
            ("", "not a duration"),
            ("99999999999999999999999d", "not a duration"),
            ("0s", "at least"),
            ("366d", "at most"),
        ] {
            assert!(window(text).unwrap_err().contains(cause), "{text}: {:?}", window(text));
        }
    }

    #[test]
    fn sizes_are_decimal_or_binary_as_written() {
        for (text, bytes) in
            [("512MB", 512_000_000), ("4GiB", 4 << 30), ("4Gi", 4 << 30), ("1.5 gib", 3 << 29)]
        {
            assert_eq!(memory(text), Ok(bytes), "{text}");
        }
        assert!(memory("512").unwrap_err().contains("512 bytes"));
        assert!(memory("1,5GB").unwrap_err().contains("not a size"));
        assert!(memory("99999999EB").unwrap_err().contains("too large"));
    }
}
