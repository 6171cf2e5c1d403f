//! Holds the manual, the manual page and the example file to what the program does.

use std::collections::BTreeSet;
use std::fs;

use masterline::config::{Config, Source};
use testkit::{Ca, scratch_dir};

use super::{check, project_file, run};

/// A row of the manual: the key in full, and the default where the row spells it as TOML.
fn documented() -> Vec<(String, Option<String>)> {
    let manual = project_file("docs/configuration.md");
    let (mut tables, mut rows) = (Vec::new(), Vec::new());
    for line in manual.lines() {
        if line.starts_with('#') {
            tables = quoted(line)
                .map(|name| format!("{}.", name.trim_matches(['[', ']'])))
                .collect();
            tables.extend((line == "### Top level").then(String::new));
        } else if line.starts_with("| `") {
            let cells: Vec<_> = line.split('|').map(str::trim).collect();
            let default = cells[3]
                .strip_prefix('`')
                .and_then(|cell| cell.strip_suffix('`'));
            for table in &tables {
                let key = format!("{table}{}", cells[1].trim_matches('`'));
                rows.push((key, default.map(Into::into)));
            }
        }
    }
    rows
}

fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

fn file_with(key: &str, value: &str) -> String {
    match key.strip_prefix("route.") {
        Some(key) => format!("[[route]]\n{key} = {value}\n"),
        None => format!("{key} = {value}\n"),
    }
}

/// Every key below `table`, as the program lists them when it meets one that it does not know.
fn accepted(table: &str) -> Vec<String> {
    let message = check(file_with(&format!("{table}unheard_of"), "1")).stderr;
    let Some((_, known)) = message.split_once("unknown key `unheard_of`") else {
        return vec![table.trim_end_matches('.').to_owned()];
    };
    quoted(known)
        .flat_map(|key| accepted(&format!("{table}{key}.")))
        .collect()
}

fn resolve(text: &str) -> Config {
    let dir = scratch_dir();
    let file = dir.path().join("proxy.toml");
    fs::write(&file, text).unwrap();
    let source = Source {
        file: Some(file),
        ..Source::default()
    };
    source.load().unwrap().resolve().unwrap()
}

#[test]
fn the_manual_lists_exactly_the_keys_that_exist() {
    let listed: BTreeSet<_> = documented().into_iter().map(|(key, _)| key).collect();
    assert_eq!(listed, accepted("").into_iter().collect());
}

#[test]
fn spelling_out_a_documented_default_changes_nothing() {
    let defaults = documented()
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)));
    let defaults: Vec<_> = defaults.collect();
    assert!(defaults.len() >= 20, "{defaults:?}");
    for (key, value) in defaults {
        let table = key.rsplit_once('.').filter(|(table, _)| *table != "route");
        let without = table.map_or("[[route]]".into(), |(table, _)| file_with(table, "{}"));
        assert_eq!(
            resolve(&file_with(&key, &value)),
            resolve(&without),
            "{key}"
        );
    }
}

#[test]
fn every_flag_and_variable_is_in_the_manual_and_the_manual_page() {
    let help = run(&["--help"], &[]).stdout;
    let words = help.split(|c: char| !(c.is_ascii_alphabetic() || "-_".contains(c)));
    let names = words.filter(|word| word.starts_with("--") || word.starts_with("MASTERLINE_"));
    let names: Vec<_> = names.collect();
    assert!(names.len() > 20, "{help}");
    for path in ["docs/configuration.md", "deploy/masterline.1"] {
        let text = project_file(path).replace(r"\-", "-");
        for name in &names {
            assert!(text.contains(name), "{path} lacks {name}");
        }
    }
}

#[test]
fn the_example_file_gives_the_defaults() {
    assert_eq!(resolve(&project_file("proxy.toml")), resolve("[[route]]"));
}

#[test]
fn the_example_file_works_with_every_line_uncommented() {
    let example = project_file("proxy.toml");
    let is_setting = |line: &&str| line.starts_with('[') || line.contains(" = ");
    let lines = example
        .lines()
        .map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line));
    let dir = scratch_dir();
    let at = |name: &str| dir.path().join(name);
    fs::write(at("proxy.toml"), lines.collect::<Vec<_>>().join("\n")).unwrap();
    let ca = Ca::generate();
    let identity = ca.issue_local();
    fs::copy(ca.cert(), at("ca.pem")).unwrap();
    for stem in ["server", "client"] {
        fs::copy(&identity.cert, at(&format!("{stem}.pem"))).unwrap();
        fs::copy(&identity.key, at(&format!("{stem}.key"))).unwrap();
    }
    for name in ["redis.password", "sentinel.password"] {
        fs::write(at(name), "secret\n").unwrap();
    }
    let outcome = run(&["check", at("proxy.toml").to_str().unwrap()], &[]);
    assert!(
        outcome.stdout.contains("replicas of mymaster"),
        "{outcome:?}"
    );
}
