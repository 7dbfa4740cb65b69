//! The values that settings take. Each is read from the same text in a flag and in the file.

use std::fmt::{self, Display, Formatter};
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use lifeline_client::names::Upstream;
use lifeline_policy::{Prefer, Switch};
use lifeline_problem::Problem;
use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
use serde::{Serialize, Serializer};

/// A value that is written as one piece of text.
pub(crate) trait Textual: Sized {
    /// `text` has no space around it.
    fn parse(text: &str) -> Result<Self, Problem>;
    fn print(&self) -> String;
}

/// Lets clap and serde use a [`Textual`] type. Its generic parameters go in the brackets.
macro_rules! for_flags_and_files {
    ([$($generics:tt)*] $name:ty) => {
        impl<$($generics)*> FromStr for $name {
            type Err = Problem;

            fn from_str(text: &str) -> Result<Self, Problem> {
                Self::parse(text.trim())
            }
        }

        impl<'de, $($generics)*> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
            }
        }

        impl<$($generics)*> Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(&self.print())
            }
        }
    };
}

for_flags_and_files!([] Target);
for_flags_and_files!([] Address);
for_flags_and_files!([] Nameserver);
for_flags_and_files!([] Preference);
for_flags_and_files!([] LogFormat);
for_flags_and_files!([] Count);
for_flags_and_files!([const LEAST: u64, const MOST: u64] Span<LEAST, MOST>);
for_flags_and_files!([T: Textual] OrOff<T>);

fn is_not(text: &str, wanted: impl Display, help: impl Display) -> Problem {
    Problem::new(format!("`{text}` is not {wanted}"), help)
}

#[derive(Clone)]
pub(crate) struct Target(pub(crate) Upstream);

impl Textual for Target {
    fn parse(text: &str) -> Result<Target, Problem> {
        Ok(Target(text.parse()?))
    }

    fn print(&self) -> String {
        self.0.to_string()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Address(pub(crate) SocketAddr);

impl Textual for Address {
    fn parse(text: &str) -> Result<Address, Problem> {
        let numeric = text
            .to_ascii_lowercase()
            .replacen("localhost:", "127.0.0.1:", 1);
        match numeric.parse::<SocketAddr>() {
            Ok(address) if address.port() != 0 => Ok(Address(address)),
            _ => Err(is_not(
                text,
                "an address and a port",
                "write it like 127.0.0.1:6443 or [::1]:6443",
            )),
        }
    }

    fn print(&self) -> String {
        self.0.to_string()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Nameserver(pub(crate) SocketAddr);

impl Textual for Nameserver {
    fn parse(text: &str) -> Result<Nameserver, Problem> {
        match (text.parse::<SocketAddr>(), text.parse::<IpAddr>()) {
            (Ok(address), _) => Ok(Nameserver(address)),
            (_, Ok(ip)) => Ok(Nameserver(SocketAddr::new(ip, 53))),
            _ => Err(is_not(
                text,
                "a nameserver's address",
                "write IP or IP:PORT",
            )),
        }
    }

    fn print(&self) -> String {
        self.0.to_string()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Preference(pub(crate) Prefer);

impl Textual for Preference {
    fn parse(text: &str) -> Result<Preference, Problem> {
        match text.parse::<IpAddr>() {
            Ok(ip) => Ok(Preference(Prefer::Address(ip.to_canonical()))),
            Err(_) if text.eq_ignore_ascii_case("local") => Ok(Preference(Prefer::Local)),
            Err(_) if text.eq_ignore_ascii_case("nearest") => Ok(Preference(Prefer::Nearest)),
            Err(_) => Err(Problem::new(
                format!("`{text}` is no backend"),
                "write an IP address with no port, or local or nearest",
            )),
        }
    }

    fn print(&self) -> String {
        match self.0 {
            Prefer::Address(ip) => ip.to_string(),
            Prefer::Local => "local".into(),
            Prefer::Nearest => "nearest".into(),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

impl Textual for LogFormat {
    fn parse(text: &str) -> Result<LogFormat, Problem> {
        match &*text.to_ascii_lowercase() {
            "text" => Ok(LogFormat::Text),
            "json" => Ok(LogFormat::Json),
            _ => Err(is_not(text, "a log format", "write text or json")),
        }
    }

    fn print(&self) -> String {
        match self {
            LogFormat::Text => "text".into(),
            LogFormat::Json => "json".into(),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Count(pub(crate) usize);

impl Textual for Count {
    fn parse(text: &str) -> Result<Count, Problem> {
        match text.parse() {
            Ok(count @ 1..=1_000_000) => Ok(Count(count)),
            _ => Err(is_not(text, "a count", "write a number from 1 to 1000000")),
        }
    }

    fn print(&self) -> String {
        self.0.to_string()
    }
}

/// A duration from `LEAST` to `MOST` milliseconds.
#[derive(Clone, Copy)]
pub(crate) struct Span<const LEAST: u64, const MOST: u64>(pub(crate) Duration);

impl<const LEAST: u64, const MOST: u64> Textual for Span<LEAST, MOST> {
    fn parse(text: &str) -> Result<Self, Problem> {
        let least = Duration::from_millis(LEAST);
        let most = Duration::from_millis(MOST);
        if let Ok(span) = humantime::parse_duration(text)
            && (least..=most).contains(&span)
        {
            return Ok(Span(span));
        }
        let [least, most] = [least, most].map(humantime::format_duration);
        let wanted = format!("a duration from {least} to {most}");
        Err(is_not(
            text,
            wanted,
            format!("write a number and a unit, like {least}"),
        ))
    }

    fn print(&self) -> String {
        humantime::format_duration(self.0).to_string()
    }
}

impl<const LEAST: u64, const MOST: u64> From<Span<LEAST, MOST>> for Duration {
    fn from(span: Span<LEAST, MOST>) -> Duration {
        span.0
    }
}

#[derive(Clone, Copy)]
pub(crate) enum OrOff<T> {
    On(T),
    Off,
}

impl<T: Textual> Textual for OrOff<T> {
    fn parse(text: &str) -> Result<OrOff<T>, Problem> {
        // A tool that reads YAML 1.1 and writes it back turns `off` into `false`.
        if text.eq_ignore_ascii_case("off") || text.eq_ignore_ascii_case("false") {
            return Ok(OrOff::Off);
        }
        T::parse(text).map(OrOff::On).map_err(|problem| {
            let help = format!("{}, or off", problem.help());
            problem.with_help(help)
        })
    }

    fn print(&self) -> String {
        match self {
            OrOff::On(value) => value.print(),
            OrOff::Off => "off".into(),
        }
    }
}

/// Unlike the others, it is written as a boolean where it can be.
#[derive(Clone, Copy, serde::Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Choice(pub(crate) Switch);

impl FromStr for Choice {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Choice, Problem> {
        match &*text.trim().to_ascii_lowercase() {
            "true" | "yes" | "y" | "on" => Ok(Choice(Switch::On)),
            "false" | "no" | "n" | "off" => Ok(Choice(Switch::Off)),
            "auto" => Ok(Choice(Switch::Auto)),
            _ => Err(is_not(text, "a choice", "write true, false or auto")),
        }
    }
}

impl TryFrom<String> for Choice {
    type Error = Problem;

    fn try_from(text: String) -> Result<Choice, Problem> {
        text.parse()
    }
}

impl Serialize for Choice {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Switch::Auto => serializer.serialize_str("auto"),
            switch => serializer.serialize_bool(switch == Switch::On),
        }
    }
}

/// A repeatable setting takes a list, one value, or nothing.
pub(super) fn one_or_many<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Textual,
{
    deserializer.deserialize_any(List(PhantomData))
}

struct List<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + Textual> Visitor<'de> for List<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("an address like \"127.0.0.1:6443\", or a list of them")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Vec<T>, E> {
        Ok(Vec::new())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        Ok(vec![T::parse(text.trim()).map_err(E::custom)?])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect()
    }
}
