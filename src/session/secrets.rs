//! Telling secrets from other text, and keeping them out of what fleet stores and shows.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::environment::Variables;

static PASSWORD_IN_URL: LazyLock<Regex> = LazyLock::new(|| regex(r"://[^/\s:@]*:([^/\s@]+)@"));
static NAMED_VALUE: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"([A-Za-z][\w.-]*)["']?\s*[=:]\s*["']?([^\s"',;&}{$][^\s"',;&}]*)"#));
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    regex(r"\b(?:Bearer\s+([\w.~+/=-]{8,})|((?:sk-|ghp_|gho_|github_pat_|xox[bp]-)[\w-]{16,}))")
});

fn regex(source: &str) -> Regex {
    Regex::new(source).expect("the pattern is valid")
}

fn words(name: &str) -> Vec<String> {
    name.split(['_', '-', '.'])
        .filter(|word| !word.is_empty())
        .map(str::to_ascii_uppercase)
        .collect()
}

fn is_secret_name(name: &str) -> bool {
    let words = words(name);
    let is_secret = |word: &String| {
        [
            "KEY",
            "KEYS",
            "SECRETS",
            "PASSWORDS",
            "PASS",
            "PAT",
            "AUTH",
            "CREDENTIAL",
            "CREDENTIALS",
            "COOKIE",
            "AUTHORIZATION",
        ]
        .contains(&word.as_str())
            || ["TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "APIKEY"]
                .iter()
                .any(|end| word.ends_with(end))
    };
    let has_tokens = words
        .windows(2)
        .any(|pair| pair[1] == "TOKENS" && ["API", "AUTH", "ACCESS"].contains(&pair[0].as_str()));
    let points_elsewhere =
        ["FILE", "PATH", "DIR", "SOCK", "URL", "VAR", "MS", "TTL", "LIMIT", "HELPER"];
    (has_tokens || words.iter().any(is_secret))
        && !words.last().is_some_and(|last| points_elsewhere.contains(&last.as_str()))
}

/// By its name, or by a value that holds a password, as a URL or connection string can, or looks like a token.
pub fn is_secret_variable(name: &str, value: &str) -> bool {
    let has_secret_setting =
        || NAMED_VALUE.captures_iter(value).any(|found| is_secret_setting(&found[1], &found[2]));
    is_secret_name(name)
        || value.len() < 1024 && value.contains('=') && has_secret_setting()
        || value.contains('@') && PASSWORD_IN_URL.is_match(value)
        || value.len() > 16 && is_token(value)
}

fn is_token(value: &str) -> bool {
    ["sk-", "ghp_", "gho_", "github_pat_", "xoxb-", "xoxp-"]
        .iter()
        .any(|prefix| value.starts_with(prefix))
}

/// On a command line, `--key enter` and `env_key=NAME` are no secrets.
fn is_secret_setting(name: &str, value: &str) -> bool {
    let words = words(name);
    let is_vague =
        matches!(&words[..], [only] if ["KEY", "PASS", "AUTH", "PAT"].contains(&only.as_str()));
    let is_switch = value.len() < 4 || ["true", "false", "Bearer"].contains(&value);
    is_secret_name(name)
        && !words.contains(&"ENV".to_owned())
        && !is_switch
        && (!is_vague || value.len() >= 16)
}

pub fn reference(name: &str) -> String {
    format!("{{{{secret:{name}}}}}")
}

/// The secret values that a launch knows, longest first, with the variable that holds each.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Secrets(Vec<(String, String)>);

impl Secrets {
    pub fn among(environment: &Variables, is_listed: impl Fn(&str) -> bool) -> Self {
        let text =
            environment.iter().filter_map(|(name, value)| Some((name.to_str()?, value.to_str()?)));
        // Replacing a password like `postgres` would garble ordinary text.
        let is_distinct = |value: &str| {
            value.len() >= 12
                || value.len() >= 8 && !value.bytes().all(|byte| byte.is_ascii_alphabetic())
        };
        let secret = text.filter(|(name, value)| {
            (is_listed(name) || is_secret_variable(name, value)) && is_distinct(value)
        });
        let mut secrets: Vec<_> =
            secret.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        secrets.sort_by_key(|(_, value)| std::cmp::Reverse(value.len()));
        Self(secrets)
    }

    /// The text with `$NAME` in place of each value.
    pub fn redact(&self, text: &str) -> String {
        self.0
            .iter()
            .fold(text.to_owned(), |text, (name, value)| text.replace(value, &format!("${name}")))
    }

    /// Like [`Self::redact`], for a shell command, in which secrets can also be told by their form.
    pub fn redact_script(&self, script: &str) -> String {
        let mut words: Vec<String> = script.split(' ').map(str::to_owned).collect();
        let lifted = self.lift_from(&mut words);
        lifted.keys().fold(words.join(" "), |script, name| {
            script.replace(&reference(name), &format!("${name}"))
        })
    }

    /// Puts references in place of the secrets in a command, and returns the value of each.
    pub fn lift_from(&self, command: &mut [String]) -> BTreeMap<String, String> {
        let mut lifted = BTreeMap::new();
        let mut flag = String::new();
        for word in command {
            for (name, value) in
                self.0.iter().filter(|(_, value)| word.contains(value)).cloned().collect::<Vec<_>>()
            {
                *word = word.replace(&value, &reference(&name));
                lifted.insert(name, value);
            }
            let mut lift =
                |label: &str, value: &str| {
                    let is_variable = label.bytes().all(|byte| {
                        byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_'
                    });
                    let base = if is_variable {
                        label.to_owned()
                    } else {
                        format!("FLEET_SECRET_{}", words(label).join("_"))
                    };
                    let mut names = (1..).map(|number| {
                        if number == 1 { base.clone() } else { format!("{base}_{number}") }
                    });
                    let name = names
                        .find(|name| lifted.get(name).is_none_or(|taken| taken == value))
                        .expect("the names never end");
                    lifted.insert(name.clone(), value.to_owned());
                    reference(&name)
                };
            if is_secret_setting(&flag, word)
                && !word.starts_with('-')
                && !word.contains("{{secret:")
            {
                *word = lift(&flag, word);
            }
            flag = if word.starts_with("--") && !word.contains('=') {
                word.clone()
            } else {
                String::new()
            };
            *word = lift_patterns(word, &mut lift);
        }
        lifted
    }
}

fn lift_patterns(word: &str, lift: &mut impl FnMut(&str, &str) -> String) -> String {
    let mut replace = |text: &str, pattern: &Regex, label: &dyn Fn(&Captures) -> Option<String>| {
        let lift_last_group = |found: &Captures| {
            let (whole, value) = (
                found.get(0).expect("the match"),
                found.iter().flatten().last().expect("the match"),
            );
            let is_lifted =
                value.as_str().contains("{{secret:") || text[..whole.start()].ends_with("{{");
            match label(found).filter(|_| !is_lifted) {
                Some(label) => [
                    &text[whole.start()..value.start()],
                    &lift(&label, value.as_str()),
                    &text[value.end()..whole.end()],
                ]
                .concat(),
                None => whole.as_str().to_owned(),
            }
        };
        pattern.replace_all(text, lift_last_group).into_owned()
    };
    let word = replace(word, &PASSWORD_IN_URL, &|_| Some("password".to_owned()));
    let word = replace(&word, &NAMED_VALUE, &|found| {
        is_secret_setting(&found[1], &found[2]).then(|| found[1].to_owned())
    });
    replace(&word, &TOKEN, &|_| Some("token".to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lifted(line: &str) -> String {
        let environment = Variables::from([("MY_TOKEN".into(), "held-in-a-variable".into())]);
        let mut command = shlex::split(line).unwrap();
        let values = Secrets::among(&environment, |_| false).lift_from(&mut command);
        let restored = |word: &String| {
            values
                .iter()
                .fold(word.clone(), |word, (name, value)| word.replace(&reference(name), value))
        };
        assert_eq!(command.iter().map(restored).collect::<Vec<_>>(), shlex::split(line).unwrap());
        command.join(" ")
    }

    #[test]
    fn secrets_in_a_command_become_references() {
        for (line, stored) in [
            ("x --auth=held-in-a-variable", "x --auth={{secret:MY_TOKEN}}"),
            ("x --api-key abcd1234", "x --api-key {{secret:FLEET_SECRET_API_KEY}}"),
            ("env A_KEY=abcd1234 x", "env A_KEY={{secret:A_KEY}} x"),
            ("x https://me:pw@host/", "x https://me:{{secret:FLEET_SECRET_PASSWORD}}@host/"),
            (r#"x '{"env":{"B_TOKEN":"abcd"}}'"#, r#"x {"env":{"B_TOKEN":"{{secret:B_TOKEN}}"}}"#),
            (
                "x -H 'Authorization: Bearer abcd1234'",
                "x -H Authorization: Bearer {{secret:FLEET_SECRET_TOKEN}}",
            ),
        ] {
            assert_eq!(lifted(line), stored);
        }
    }

    #[test]
    fn a_script_keeps_only_the_names_of_its_secrets() {
        let script = Secrets::default().redact_script("API_KEYS=abcd1234  make test --token abcd");
        assert_eq!(script, "API_KEYS=$API_KEYS  make test --token $FLEET_SECRET_TOKEN");
    }

    #[test]
    fn a_password_inside_a_value_makes_the_variable_secret() {
        let found = ["Server=x;Password=abcd1234", "postgres://me:pw@db", "Server=x;User=me"]
            .map(|value| is_secret_variable("DB", value));
        assert_eq!(found, [true, true, false]);
    }

    #[test]
    fn ordinary_flags_stay_as_they_are() {
        let line = "x --max-tokens 4096 --key enter -c p.env_key=MY_KEY --token-file t.txt --no-auth --go http://host:80/a@b";
        assert_eq!(lifted(line), line);
    }
}
