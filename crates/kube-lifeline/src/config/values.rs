//! The values that settings take. Each is read from the same text in a flag and in the file.

use std::fmt::{self, Display, Formatter};
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use lifeline_policy::Prefer;
use lifeline_proxy::discovery::Upstream;
use lifeline_proxy::input::plain;
use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
use serde::{Serialize, Serializer};

/// Gives a type `FromStr`, `Display` and serde, from its parser and its printer.
macro_rules! textual {
    ([$($generics:tt)*] $name:ty, $parse:expr, $print:expr) => {
        impl<$($generics)*> FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let parse: fn(&str) -> Result<Self, String> = $parse;
                parse(text.trim()).map_err(|problem| plain(&problem))
            }
        }

        impl<$($generics)*> Display for $name {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                let print: fn(&Self) -> String = $print;
                f.write_str(&print(self))
            }
        }

        impl<'de, $($generics)*> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
            }
        }

        impl<$($generics)*> Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    };
}

#[derive(Clone)]
pub(crate) struct Target(pub(crate) Upstream);
textual!([] Target, |text| text.parse().map(Target).map_err(|error| error.to_string()), |it| it.0.to_string());

#[derive(Clone)]
pub(crate) struct Address(pub(crate) SocketAddr);
textual!([] Address, |text| parse_address(text).map(Address), |it| it.0.to_string());

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let parsed = text.to_ascii_lowercase().replacen("localhost:", "127.0.0.1:", 1).parse::<SocketAddr>();
    let advice = "write it like 127.0.0.1:6443 or [::1]:6443";
    parsed
        .ok()
        .filter(|address| address.port() != 0)
        .ok_or_else(|| format!("`{text}` is not an address and a port; {advice}"))
}

#[derive(Clone)]
pub(crate) struct Nameserver(pub(crate) SocketAddr);
textual!([] Nameserver, parse_nameserver, |it| it.0.to_string());

fn parse_nameserver(text: &str) -> Result<Nameserver, String> {
    let address = text.parse().or_else(|_| text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, 53)));
    address.map(Nameserver).map_err(|_| format!("`{text}` is not a nameserver's address; write IP or IP:PORT"))
}

#[derive(Clone)]
pub(crate) struct Preference(pub(crate) Prefer);
textual!([] Preference, parse_preference, |it| match it.0 {
    Prefer::Address(ip) => ip.to_string(),
    Prefer::Local => "local".into(),
});

fn parse_preference(text: &str) -> Result<Preference, String> {
    match text.parse::<IpAddr>() {
        Ok(ip) => Ok(Preference(Prefer::Address(ip.to_canonical()))),
        Err(_) if text.eq_ignore_ascii_case("local") => Ok(Preference(Prefer::Local)),
        Err(_) => Err(format!("`{text}` is no backend; write an IP address with no port, or local")),
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}
textual!([] LogFormat, parse_log_format, |it| if *it == LogFormat::Json { "json" } else { "text" }.into());

fn parse_log_format(text: &str) -> Result<LogFormat, String> {
    match &*text.to_ascii_lowercase() {
        "text" => Ok(LogFormat::Text),
        "json" => Ok(LogFormat::Json),
        _ => Err(format!("`{text}` is not a log format; write text or json")),
    }
}

#[derive(Clone)]
pub(crate) struct Count(pub(crate) usize);
textual!([] Count, parse_count, |it| it.0.to_string());

fn parse_count(text: &str) -> Result<Count, String> {
    let count = text.parse().ok().filter(|count| (1..=1_000_000).contains(count));
    count.map(Count).ok_or_else(|| format!("`{text}` is not a count; write a number from 1 to 1000000"))
}

/// A duration from `LEAST` to `MOST` milliseconds.
#[derive(Clone)]
pub(crate) struct Span<const LEAST: u64, const MOST: u64>(pub(crate) Duration);
textual!([const LEAST: u64, const MOST: u64] Span<LEAST, MOST>, |text| parse_span(text, LEAST, MOST).map(Span), |it| {
    humantime::format_duration(it.0).to_string()
});

fn parse_span(text: &str, least: u64, most: u64) -> Result<Duration, String> {
    let bounds = [least, most].map(Duration::from_millis);
    let [least, most] = bounds.map(humantime::format_duration);
    let span = humantime::parse_duration(text).ok().filter(|span| (bounds[0]..=bounds[1]).contains(span));
    span.ok_or_else(|| {
        format!("`{text}` is not a duration from {least} to {most}; write a number and a unit, like {least}")
    })
}

#[derive(Clone)]
pub(crate) struct OrOff<T>(pub(crate) Option<T>);
textual!([T: FromStr<Err = String> + Display] OrOff<T>, parse_or_off, |it| it.0.as_ref().map_or("off".into(), T::to_string));

fn parse_or_off<T: FromStr<Err = String>>(text: &str) -> Result<OrOff<T>, String> {
    // A tool that reads YAML 1.1 and writes it back turns `off` into `false`.
    if ["off", "false"].iter().any(|off| text.eq_ignore_ascii_case(off)) {
        return Ok(OrOff(None));
    }
    text.parse().map(|value| OrOff(Some(value))).map_err(|problem| format!("{problem}, or off"))
}

/// A repeatable setting takes a list, one value, or nothing.
pub(super) fn one_or_many<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + FromStr<Err = String>,
{
    struct List<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de> + FromStr<Err = String>> Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
            f.write_str("an address or a list of them; write it like \"127.0.0.1:6443\"")
        }

        fn visit_unit<E: de::Error>(self) -> Result<Vec<T>, E> {
            Ok(Vec::new())
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
            Ok(vec![text.parse().map_err(E::custom)?])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
            std::iter::from_fn(|| items.next_element().transpose()).collect()
        }
    }

    deserializer.deserialize_any(List(PhantomData))
}
