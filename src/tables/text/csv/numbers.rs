//! The ways in which a cell can spell a number.

use std::borrow::Cow;

/// The most that a DECIMAL holds. Longer runs of digits are identifiers.
const MAX_DIGITS: usize = 38;
const NOT_FINITE: [&str; 4] = ["NaN", "nan", "inf", "-inf"];
/// What people and programs write where they have no number, in any letter case.
const MISSING: [&str; 8] = ["n/a", "#n/a", "na", "null", "\\n", "-", "<not counted>", "<not supported>"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Integer(i128),
    /// `0x1139`, which is an address.
    Hex(u64),
    Float(f64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Notation {
    /// `1,234.5`
    #[default]
    DecimalPoint,
    /// `1.234,5`
    DecimalComma,
}

impl Notation {
    /// `text` has no space around it.
    pub fn parse(self, text: &str) -> Option<Number> {
        let (decimal_mark, thousands_mark) = if self == Self::DecimalPoint { ('.', ',') } else { (',', '.') };
        if !text.contains(',') && (self == Self::DecimalPoint || !text.contains('.')) {
            return plain_number(text);
        }
        let (whole, fraction) = text.split_at(text.find(decimal_mark).unwrap_or(text.len()));
        let whole = match whole.contains(thousands_mark) {
            true if is_grouped(whole, thousands_mark) => Cow::from(whole.replace(thousands_mark, "")),
            true => return None,
            false => Cow::from(whole),
        };
        plain_number(&format!("{whole}{}", fraction.replacen(decimal_mark, ".", 1)))
    }
}

/// As `12 000` is, which may be one number or a list of two.
pub fn is_spaced_number(text: &str) -> bool {
    let whole = text.split(['.', ',']).next().unwrap_or_default();
    [' ', '\u{a0}', '\u{202f}', '\''].into_iter().any(|mark| whole.contains(mark) && is_grouped(whole, mark))
}

pub fn means_missing(text: &str) -> bool {
    MISSING.iter().any(|mark| text.eq_ignore_ascii_case(mark))
}

/// Whether text must be quoted for it to be read back as text. Hex is meant to come back as a number.
pub fn reads_as_number(text: &str) -> bool {
    matches!(plain_number(text.trim()), Some(Number::Integer(_) | Number::Float(_)))
}

fn plain_number(text: &str) -> Option<Number> {
    let magnitude = text.strip_prefix(['-', '+']).unwrap_or(text);
    if is_digits(magnitude) {
        return if magnitude.len() <= MAX_DIGITS { text.parse().ok().map(Number::Integer) } else { None };
    }
    if let Some(digits) = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        return if digits.starts_with('+') { None } else { u64::from_str_radix(digits, 16).ok().map(Number::Hex) };
    }
    if NOT_FINITE.contains(&text) {
        return text.parse().ok().map(Number::Float);
    }
    // Rust also takes words such as `infinity`, and makes an infinity of a hash such as `12e4567`.
    text.parse().ok().filter(|number: &f64| number.is_finite()).map(Number::Float)
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// As `1.234.567` is with a point.
fn is_grouped(text: &str, mark: char) -> bool {
    let mut groups = text.strip_prefix(['-', '+']).unwrap_or(text).split(mark);
    let leads = groups.next().is_some_and(|first| is_digits(first) && first.len() <= 3 && !first.starts_with('0'));
    leads && groups.all(|group| is_digits(group) && group.len() == 3)
}

#[cfg(test)]
mod tests {
    use super::Notation::{DecimalComma, DecimalPoint};
    use super::Number::{Float, Hex, Integer};

    #[test]
    fn each_notation_reads_its_own_marks() {
        for (text, with_point, with_comma) in [
            ("-12", Some(Integer(-12)), Some(Integer(-12))),
            ("0xff", Some(Hex(255)), Some(Hex(255))),
            ("1.5", Some(Float(1.5)), None),
            ("1,5", None, Some(Float(1.5))),
            ("1,250", Some(Integer(1250)), Some(Float(1.25))),
            ("0,250", None, Some(Float(0.25))),
            ("1,250.5", Some(Float(1250.5)), None),
            ("-1.250,5", None, Some(Float(-1250.5))),
            ("1,250,000", Some(Integer(1_250_000)), None),
            ("-2,0E1", None, Some(Float(-20.0))),
            ("1,2,3", None, None),
            ("1.2.3", None, None),
            ("12e4567", None, None),
            ("infinity", None, None),
        ] {
            assert_eq!((DecimalPoint.parse(text), DecimalComma.parse(text)), (with_point, with_comma), "{text}");
        }
    }
}
