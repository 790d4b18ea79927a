//! The values of `format` that are enforced, each as a `pattern`.

use std::collections::HashMap;
use std::sync::LazyLock;

const HEX: &str = "[0-9a-fA-F]";

/// Returns `None` for a format that isn't known. JSON Schema treats such a format as an annotation.
pub fn pattern(format: &str) -> Option<&'static str> {
    static PATTERNS: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
        let named = [
            ("date", date()),
            ("time", time()),
            ("date-time", format!("{}[Tt]{}", date(), time())),
            ("duration", duration()),
            ("email", email()),
            ("hostname", format!("(?=.{{1,253}}$){}", hostname())),
            ("ipv4", ipv4()),
            ("ipv6", ipv6()),
            ("uri", uri()),
            ("uuid", uuid(HEX, HEX)),
        ];
        let named = named.map(|(name, pattern)| (name.to_owned(), pattern));
        let versions = (1..=8).map(|version| (format!("uuid{version}"), uuid(&version.to_string(), "[89abAB]")));
        named.into_iter().chain(versions).map(|(name, pattern)| (name, format!("^(?:{pattern})$"))).collect()
    });
    PATTERNS.get(format).map(String::as_str)
}

/// Matches the days of the Gregorian calendar, which has no year 0.
fn date() -> String {
    let year = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])";
    let day = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)";
    let multiple_of_four = "(?:0[48]|[2468][048]|[13579][26])";
    format!("(?:{year}-{day}|(?:[0-9]{{2}}{multiple_of_four}|{multiple_of_four}00)-02-29)")
}

/// Leaves out the leap second. Whether one is valid depends on the day, and common validators refuse them all.
fn time() -> String {
    let minute = "(?:[01][0-9]|2[0-3]):[0-5][0-9]";
    format!(r"{minute}:[0-5][0-9](?:\.[0-9]{{1,20}})?(?:[Zz]|[+-]{minute})")
}

/// Matches ISO 8601's durations in whole units, in which any unit may be left out.
fn duration() -> String {
    let some_of = |[first, second, third]: [char; 3]| {
        let rest = format!("(?:[0-9]+{third})?");
        format!("(?:[0-9]+{first}(?:[0-9]+{second})?{rest}|[0-9]+{second}{rest}|[0-9]+{third})")
    };
    let days = some_of(['Y', 'M', 'D']);
    let hours = some_of(['H', 'M', 'S']);
    format!("P(?:{days}(?:T{hours})?|T{hours}|[0-9]+W)")
}

fn hostname() -> String {
    let label = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
    format!(r"{label}(?:\.{label})*")
}

/// Matches a mailbox of RFC 5321, which has at most 64 characters before the `@`.
fn email() -> String {
    let atom = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+";
    let quoted = r#""(?:[ !#-\[\]-~]|\\[ -~])*""#;
    format!(
        r"(?=.{{1,64}}@[^@]*$)(?:{atom}(?:\.{atom})*|{quoted})@(?:{}|\[(?:{}|IPv6:{})\])",
        hostname(),
        ipv4(),
        ipv6()
    )
}

fn ipv4() -> String {
    let byte = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    format!(r"{byte}(?:\.{byte}){{3}}")
}

/// An address has eight groups, of which the last two may be an IPv4 address. `::` stands for one or more of them.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let mut plain = vec![format!("(?:{group}:){{7}}{group}")];
    let mut before_ipv4 = vec![format!("(?:{group}:){{6}}")];
    for leading in 0..=7_usize {
        let start = if leading == 0 { "::".to_owned() } else { format!("(?:{group}:){{{leading}}}:") };
        let rest = 6_usize.checked_sub(leading).map(|more| format!("(?:{group}(?::{group}){{0,{more}}})?"));
        plain.push(format!("{start}{}", rest.unwrap_or_default()));
        before_ipv4.extend(5_usize.checked_sub(leading).map(|more| format!("{start}(?:{group}:){{0,{more}}}")));
    }
    format!("(?:{}|(?:{}){})", plain.join("|"), before_ipv4.join("|"), ipv4())
}

/// Matches a URI of RFC 3986.
fn uri() -> String {
    let letter = |more: &str| format!("(?:[a-zA-Z0-9._~!$&'()*+,;={more}-]|%{HEX}{{2}})");
    let future_address = format!(r"[vV]{HEX}+\.[a-zA-Z0-9._~!$&'()*+,;=:-]+");
    let host = format!(r"(?:\[(?:{}|{future_address})\]|{}*)", ipv6(), letter(""));
    let with_authority = format!("//(?:{}*@)?{host}(?::[0-9]*)?(?:/{}*)?", letter(":"), letter(":@/"));
    let without_authority = format!("/?(?:{}{}*)?", letter(":@"), letter(":@/"));
    let tail = letter(":@/?");
    format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{with_authority}|{without_authority})(?:\?{tail}*)?(?:#{tail}*)?")
}

fn uuid(version: &str, variant: &str) -> String {
    format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
}
