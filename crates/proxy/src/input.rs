//! Reading what comes from outside: files, YAML and text.

pub mod file;
pub mod yaml;

/// Outside text made safe for one line of a log or a terminal: control characters are escaped, and it is cut short.
pub fn plain(text: &str) -> String {
    const LONGEST: usize = 400;
    let mut safe = String::new();
    for character in text.chars().take(LONGEST) {
        let reorders_or_breaks = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders_or_breaks {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    if text.chars().nth(LONGEST).is_some() {
        safe.push_str("...");
    }
    safe
}
