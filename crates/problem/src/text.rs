//! Text from outside, made safe to show.

const LONGEST: usize = 400;

/// For one line of a log or a terminal: control characters are escaped, and it is cut short.
pub fn plain(text: &str) -> String {
    let mut safe = String::new();
    let mut characters = text.chars();
    for character in characters.by_ref().take(LONGEST) {
        let reorders_or_breaks =
            matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders_or_breaks {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    if characters.next().is_some() {
        safe.push_str("...");
    }
    safe
}
