//! `perfql report NAME -- PROGRAM ARGS...`: the program as parameters of the report.

use std::os::unix::fs::FileTypeExt;

use perfql::Parameters;

use super::reports::Script;
use super::{live, messages};

const OWN_INPUT: &str = "/dev/stdin";

/// Binds `$command`, or in a report on two programs `$new_command`. Redirected input goes to the program too.
pub fn bind(words: &[String], script: &Script, parameters: &mut Parameters) -> Result<(), String> {
    let subjects = live::subjects(script);
    let takes = |name: &&str| script.uses(name) || subjects.contains(name);
    let Some(name) = ["command", "new_command"].into_iter().find(takes) else {
        return Err(format!("{} runs no program, so leave out -- and what follows it", script.name));
    };
    if script.declares("old_command") && !parameters.contains_key("old_command") {
        return Err(format!("the program after -- is the new one, so {} also needs --set old_command=", script.name));
    }
    if parameters.insert(name.into(), command_line(words)).is_some() {
        return Err(format!("give the program either after -- or with --set {name}=, not both"));
    }
    let Ok(input) = std::fs::metadata(OWN_INPUT).map(|input| input.file_type()) else { return Ok(()) };
    if parameters.contains_key("stdin") || !input.is_file() && !input.is_fifo() {
        return Ok(());
    }
    // A file is opened anew for each run, but a pipe can be read only once.
    let takes_input = script.uses("stdin") || subjects.contains(&"command");
    if takes_input && (input.is_file() || !script.uses("runs")) {
        parameters.insert("stdin".into(), OWN_INPUT.into());
    } else if input.is_file() {
        return Err(format!(
            "{} cannot pass standard input on to the program. Run it through a shell: -- sh -c 'exec PROGRAM < FILE'",
            script.name
        ));
    } else {
        messages::say("notice", "the program runs several times, so it gets empty input and not that of the pipe");
    }
    Ok(())
}

/// Text that splits into these words again.
fn command_line(words: &[String]) -> String {
    let quote = |(position, word): (usize, &String)| {
        // In the first word, = would make it an assignment.
        let is_plain = |c: char| c.is_alphanumeric() || "_-+./:,@%".contains(c) || c == '=' && position > 0;
        if !word.is_empty() && word.chars().all(is_plain) {
            word.clone()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    };
    words.iter().enumerate().map(quote).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_words_survive_being_joined_and_split() {
        let words = ["a=b", "", "it's", "$HOME", "~", "*", "a b", "|", "{a,b}", "#", "\\", "\"", "x\ny", "--k=v"];
        let words = words.map(String::from);
        assert_eq!(perfql_base::command::split_words(&super::command_line(&words)).unwrap(), words);
    }
}
