//! The modules that decide have no sockets and no clock, and the two drivers stay apart.

use std::fs;
use std::path::{Path, PathBuf};

/// The simulation can drive these only because time and bytes reach them as arguments.
const CORES: [&str; 6] = ["relay", "pump", "discovery", "session", "resp", "command"];

#[test]
fn the_cores_use_no_runtime_tls_or_metrics_library() {
    for module in CORES {
        assert_never_mentions(module, &["tokio", "rustls", "prometheus"]);
    }
}

#[test]
fn the_cores_read_no_clock() {
    for module in CORES {
        assert_never_mentions(module, &["Instant::now", "SystemTime", ".elapsed()"]);
    }
}

#[test]
fn the_worker_and_the_sentinel_driver_do_not_import_each_other() {
    for (module, other) in [("worker", "sentinel"), ("sentinel", "worker")] {
        assert_never_mentions(module, &[&format!("{other}::"), &format!("::{other}")]);
    }
}

#[track_caller]
fn assert_never_mentions(module: &str, words: &[&str]) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut found = Vec::new();
    for file in sources(root.join(module).with_extension("rs")) {
        let text = fs::read_to_string(&file).expect("cannot read a source file");
        // A file's own tests stand at its end.
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        for (number, line) in (1..).zip(code.lines()) {
            let is_comment = line.trim_start().starts_with("//");
            if !is_comment && words.iter().any(|word| line.contains(word)) {
                found.push(format!("{}:{number}: {}", file.display(), line.trim()));
            }
        }
    }
    assert!(found.is_empty(), "{}", found.join("\n"));
}

/// A module's file and those of its submodules, without those that only tests use.
fn sources(file: PathBuf) -> Vec<PathBuf> {
    let entries = fs::read_dir(file.with_extension("")).into_iter().flatten();
    let submodules = entries
        .map(|entry| entry.expect("cannot list a folder").path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "rs"))
        .filter(|path| !path.ends_with("tests.rs") && !path.ends_with("fixture.rs"));
    submodules.flat_map(sources).chain([file]).collect()
}
