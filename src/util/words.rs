//! Numbers as a person reads them.

/// "1 call", "12,000 calls"
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

pub fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// A share above zero is never shown as 0%.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        0.0 => "0%".into(),
        ..0.01 => "<0.01%".into(),
        percent @ ..1.0 => format!("{percent:.2}%"),
        percent @ ..10.0 => format!("{percent:.1}%"),
        percent => format!("{percent:.0}%"),
    }
}

pub fn span(millis: f64) -> String {
    match millis {
        ..1000.0 => format!("{millis:.0} ms"),
        ..10_000.0 => format!("{:.1} s", millis / 1000.0),
        ..120_000.0 => format!("{:.0} s", millis / 1000.0),
        _ => format!("{:.0} min", millis / 60_000.0),
    }
}

/// Unlike [`span`], which is for waits, it is rounded by 3% at most.
pub fn latency(millis: f64) -> String {
    let (amount, unit) = if millis < 1000.0 { (millis, "ms") } else { (millis / 1000.0, "s") };
    let decimals = usize::from(amount < 20.0) + usize::from(amount < 2.0);
    format!("{amount:.decimals$} {unit}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_digits_that_matter() {
        assert_eq!([1, 1_002_030].map(|n| counted(n, "call")), ["1 call", "1,002,030 calls"]);
        let shares = [0.0, 1e-9, 0.005, 0.021, 1.0];
        assert_eq!(shares.map(percent), ["0%", "<0.01%", "0.50%", "2.1%", "100%"]);
        assert_eq!([12.4, 1250.1, 3e4, 6e5].map(span), ["12 ms", "1.3 s", "30 s", "10 min"]);
        assert_eq!([1.04, 176.4, 6e3, 149e3].map(latency), ["1.04 ms", "176 ms", "6.0 s", "149 s"]);
    }
}
