//! Leaves no process and no file behind, however this process ends.
//!
//! Every child joins one process group, and every scratch folder lives under one root. A shell
//! outside that group waits on a pipe that only this process holds, then removes both.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use tempfile::TempDir;

static JANITOR: LazyLock<Janitor> = LazyLock::new(Janitor::start);

/// A folder that goes when it is dropped, or else when this process ends.
pub fn scratch_dir() -> TempDir {
    TempDir::with_prefix_in("", &JANITOR.root).expect("cannot create a scratch folder")
}

/// Makes `command` die with this process.
pub fn adopt(command: &mut Command) {
    command.process_group(JANITOR.anchor.id().cast_signed());
}

struct Janitor {
    root: PathBuf,
    /// Keeps the group in being while it has no other member.
    anchor: Child,
    _sweeper: Child,
}

impl Janitor {
    fn start() -> Self {
        let root = TempDir::with_prefix("masterline-")
            .expect("cannot create a folder")
            .keep();
        let anchor = await_our_end(Command::new("sh").args(["-c", "read -r _"]));
        // A second try covers a file that a dying server created during the first.
        let sweep = r#"read -r _; kill -9 "-$1"; rm -rf "$2" || { sleep 1; rm -rf "$2"; }"#;
        let group = anchor.id().to_string();
        let sweeper = await_our_end(
            Command::new("sh")
                .args(["-c", sweep, "sh", &group])
                .arg(&root),
        );
        Self {
            root,
            anchor,
            _sweeper: sweeper,
        }
    }
}

/// A group of its own keeps the shell out of reach of Ctrl-C.
fn await_our_end(shell: &mut Command) -> Child {
    shell
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .expect("cannot start sh")
}
