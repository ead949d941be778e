//! Commands are started without a shell. One that needs a shell would run, and measure something else than was meant.

use crate::{Result, failure, refuse};

const OPERATORS: [char; 8] = ['|', '&', ';', '<', '>', '(', ')', '`'];

/// The words of a command, split and unquoted as a shell does it.
pub fn split_words(command: &str) -> Result<Vec<String>> {
    let words = shlex::split(command).ok_or_else(|| failure!("the command has an unclosed quote: {command}"))?;
    if let Some(syntax) = find_syntax(command, &words) {
        // Only bash expands braces.
        let shell = if syntax.starts_with('{') { "bash" } else { "sh" };
        let quoted = command.replace('\\', "\\\\").replace('"', "\\\"").replace('`', "\\`");
        refuse!(
            "the command has the shell syntax {syntax}, but no shell runs it. Write {shell} -c \"{quoted}\", or put \
             that part in quotes to pass it on as it is"
        );
    }
    Ok(words)
}

/// The first thing that a shell would treat otherwise than as a word.
fn find_syntax(command: &str, words: &[String]) -> Option<String> {
    // In `sh -c "echo $HOME"`, the variable is for that shell to expand.
    let runs_a_script =
        words.iter().any(|word| word.starts_with('-') && !word.starts_with("--") && word.ends_with('c'));
    for (position, word) in marked_words(command).iter().enumerate() {
        let bare = &word.unquoted;
        // A line that is indented, or starts with an option, continues a long command.
        if position > 0 && word.starts_line && !bare.is_empty() && !bare.starts_with('-') {
            return Some("of a new line".into());
        }
        if let Some(start) = bare.find(OPERATORS) {
            return Some(bare[start..].chars().take_while(|c| OPERATORS.contains(c)).collect());
        }
        if let Some(name) = variables(bare).next() {
            return Some(format!("${name}"));
        }
        let is_expanded = |name: &&str| *name == "(" || !name.is_empty() && std::env::var_os(name).is_some();
        if !runs_a_script && let Some(name) = variables(&word.in_double_quotes).find(is_expanded) {
            return Some(format!("${name}"));
        }
        // perfql expands the program's own `~`.
        if position > 0 && bare.starts_with('~') {
            return Some("~".into());
        }
        if position == 0
            && let Some((name, _)) = bare.split_once('=')
            && !name.is_empty()
            && name.chars().all(is_name_character)
        {
            return Some(format!("{name}="));
        }
        let enclosed = |open: char, close: char| Some(bare.split_once(open)?.1.split_once(close)?.0);
        if let Some(choices) = enclosed('{', '}').filter(|inside| inside.contains(',') || inside.contains("..")) {
            return Some(format!("{{{choices}}}"));
        }
        // No file is named like `--filter=sort.*` or a URL, so a shell passes those on unchanged.
        let could_match_files = !bare.starts_with('-') && !bare.contains("://");
        if could_match_files && (bare.contains(['*', '?']) || enclosed('[', ']').is_some()) {
            return words.get(position).cloned();
        }
    }
    None
}

/// The parts of one word that a shell looks into.
#[derive(Default)]
struct MarkedWord {
    /// With `QUOTED` in place of each quote and each character that is quoted.
    unquoted: String,
    in_double_quotes: String,
    starts_line: bool,
}

const QUOTED: char = '\0';

fn marked_words(command: &str) -> Vec<MarkedWord> {
    let (mut words, mut word, mut quote) = (Vec::new(), MarkedWord::default(), None);
    let mut characters = command.chars();
    while let Some(character) = characters.next() {
        match (quote, character) {
            (None, '#') if word.unquoted.is_empty() => while characters.next().is_some_and(|next| next != '\n') {},
            (None, ' ' | '\t' | '\n') => {
                if !word.unquoted.is_empty() {
                    words.push(std::mem::take(&mut word));
                }
                word.starts_line = character == '\n';
            }
            (None, '\'' | '"') => {
                quote = Some(character);
                word.unquoted.push(QUOTED);
            }
            (None | Some('"'), '\\') => {
                if characters.next() != Some('\n') {
                    word.unquoted.push(QUOTED);
                    word.in_double_quotes.push(QUOTED);
                }
            }
            (None, _) => word.unquoted.push(character),
            (Some(open), _) if character == open => quote = None,
            (Some('"'), _) => word.in_double_quotes.push(character),
            (Some(_), _) => {}
        }
    }
    words.push(word);
    words
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// What follows each `$` that starts an expansion: a variable's name, or the `(` of a command.
fn variables(text: &str) -> impl Iterator<Item = &str> {
    text.split('$').skip(1).filter_map(|rest| {
        let rest = rest.strip_prefix('{').unwrap_or(rest);
        let end = rest.find(|c| !is_name_character(c)).unwrap_or(rest.len());
        match end {
            0 => rest.starts_with(['(', '?', '@', '*', '#', '!']).then(|| &rest[..1]),
            _ => Some(&rest[..end]),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unquoted_syntax_is_refused_with_the_form_that_works() {
        for (command, syntax) in [
            ("./app < in.txt", "<"),
            ("./app 2>&1", ">&"),
            ("true && ./app", "&&"),
            ("./app|wc", "|"),
            ("a; b", ";"),
            ("true\n./app", "of a new line"),
            ("./app &", "&"),
            ("./app *.txt", "*.txt"),
            ("./app in?.txt", "in?.txt"),
            ("./app in[12].txt", "in[12].txt"),
            ("./app ~/in", "~"),
            ("./app --in=$DATA/x", "$DATA"),
            ("./app ${DATA}", "$DATA"),
            ("./app \"$PATH\"", "$PATH"),
            ("./app \"$(date)\"", "$("),
            ("./app `date`", "`"),
            ("THREADS=4 ./app", "THREADS="),
            ("./app {a,b}.txt", "{a,b}"),
        ] {
            let message = split_words(command).unwrap_err().to_string();
            assert!(message.contains(&format!("shell syntax {syntax}, ")), "{command}: {message}");
            let advised = message.split_once("Write ").unwrap().1.split_once(", or put").unwrap().0;
            assert_eq!(split_words(advised).unwrap()[1..], ["-c", command]);
        }
    }

    #[test]
    fn what_a_shell_would_pass_on_is_passed_on() {
        for (command, last) in [
            ("./app '<' \"a|b\" \\*", "*"),
            ("~/app a~b", "a~b"),
            ("\n./app\n--fast\n  in.txt\n", "in.txt"),
            ("./app --filter=sort.*", "--filter=sort.*"),
            ("./app http://host/?q=1", "http://host/?q=1"),
            ("grep end$", "end$"),
            ("awk \"{print $1}\"", "{print $1}"),
            ("./app '$PATH' n=1", "n=1"),
            ("bash -lc \"echo $PATH\"", "echo $PATH"),
            ("find . -exec x {} +", "+"),
            ("./app a # b > c", "a"),
        ] {
            assert_eq!(split_words(command).unwrap().last().unwrap(), last);
        }
    }
}
