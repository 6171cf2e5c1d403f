//! Holds the command table against what the real server says of its commands.

use masterline::command::{Class, Command};
use testkit::{Deployment, Value};

fn find(name: &str) -> Command {
    let mut words = name.split('|').map(str::as_bytes);
    Command::find(words.next().unwrap(), || words.next())
}

/// Every command and subcommand: its name, and its flags and ACL categories.
fn described(commands: &Value) -> Vec<(String, Vec<String>)> {
    let each = |command: &Value| {
        let fields = command.items();
        let marks = [fields[2].texts(), fields[6].texts()].concat();
        let subcommands = fields.get(9).map(described).unwrap_or_default();
        [vec![(fields[0].text().to_lowercase(), marks)], subcommands].concat()
    };
    commands.items().iter().flat_map(each).collect()
}

#[test]
fn the_table_agrees_with_the_server() {
    let redis = Deployment::single();
    let commands = described(&redis.master().run("COMMAND"));
    assert!(commands.len() > 200, "the server listed {}", commands.len());
    for (name, marks) in commands {
        let class = find(&name).class();
        let has = |mark: &str| marks.iter().any(|other| other == mark);
        // These two only hold subcommands.
        let known = class != Class::Unknown || matches!(name.as_str(), "client" | "script");
        assert!(known, "{name} is not in the table");
        if has("write") || (has("may_replicate") && name != "pfcount") {
            assert!(
                class.writes() || class == Class::Tunnel,
                "{name} writes, and is {class:?}"
            );
        }
        if has("readonly") {
            assert!(!class.writes(), "{name} only reads, and is {class:?}");
        }
        let blocks = matches!(
            class,
            Class::Pop { .. } | Class::StreamRead { .. } | Class::Wait
        );
        assert_eq!(
            has("blocking") || has("@blocking") || name == "wait",
            blocks,
            "whether {name} blocks"
        );
    }
}

/// The server has no flag for state, so each command that may share a link is tried without
/// arguments and with plausible ones, and must leave the connection as CLIENT LIST showed it.
#[test]
fn no_command_of_a_shared_link_changes_its_connection() {
    let redis = Deployment::single();
    let mut client = redis.master().client();
    let id = client.run("CLIENT ID").int();
    let state = || {
        let list = redis.master().run("CLIENT LIST").text();
        let line = list
            .lines()
            .find(|line| line.starts_with(&format!("id={id} ")))
            .expect("it is connected");
        let keys = [
            "name", "flags", "db", "sub", "psub", "ssub", "multi", "watch", "user", "redir", "resp",
        ];
        let fields = line
            .split(' ')
            .filter(|field| keys.iter().any(|key| field.starts_with(&format!("{key}="))));
        fields.collect::<Vec<_>>().join(" ")
    };
    let before = state();
    let mut tried = 0;
    for (name, _) in described(&client.run("COMMAND")) {
        let shared = matches!(
            find(&name).class(),
            Class::Read | Class::Write | Class::Publish | Class::Scan { .. }
        );
        // The first two start a child process, and LOLWUT draws for as long as it is asked to.
        if !shared || matches!(name.as_str(), "bgsave" | "bgrewriteaof" | "lolwut") {
            continue;
        }
        for arguments in ["", " on", " 1", " key 1", " key 1 1"] {
            client.run(&(name.replace('|', " ") + arguments));
        }
        assert_eq!(state(), before, "after {name}");
        tried += 1;
    }
    assert!(tried > 150, "only {tried} commands were tried");
    client.run("SELECT 1");
    assert_ne!(state(), before, "the check must see a change of state");
}
