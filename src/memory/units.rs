//! Byte counts as people read and type them.

/// Writes a byte count as people read it.
pub(crate) fn human_bytes(bytes: usize) -> String {
    let units = [(1usize << 40, "TiB"), (1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
    match units.into_iter().find(|&(size, _)| bytes >= size) {
        Some((size, unit)) => format!("{:.1} {unit}", bytes as f64 / size as f64),
        None => format!("{bytes} B"),
    }
}

/// A bare letter is a power of 1024, as for Docker, and with a `B` it is one of 1000.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = |prefix: &str| ["", "k", "m", "g", "t"].iter().position(|&known| known == prefix);
    let (base, power) = match unit.split_at_checked(1) {
        _ if matches!(unit, "" | "b") => (1f64, Some(0)),
        Some((prefix, "" | "i" | "ib")) => (1024.0, power(prefix)),
        Some((prefix, "b")) => (1000.0, power(prefix)),
        _ => (0.0, None),
    };
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * base.powi(power as i32));
    bytes
        .filter(|&bytes| bytes >= 1.0)
        .map(|bytes| bytes as usize)
        .ok_or("expected a size, such as 512MiB, 1.5G or 2 GB")
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let good = [
            ("2g", 2 << 30),
            ("2GiB", 2 << 30),
            (" 512 MB", 512_000_000),
            ("1.5G", 3 << 29),
            ("64Mi", 64 << 20),
            ("7", 7),
            ("7B", 7),
        ];
        good.into_iter()
            .for_each(|(text, bytes)| assert_eq!(parse_size(text), Ok(bytes), "{text}"));
        for bad in ["", "0", "-1g", "g", "2x", "2gigs", "1e9", "2µ", "1,5G", "nan"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }
}
