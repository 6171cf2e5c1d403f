//! The limits that control groups, of either version, put on this process.

use std::fs;
use std::path::Path;

/// Whether CPU time is capped, so that spinning would use it up.
pub fn has_cpu_quota() -> bool {
    lowest_here("cpu.max", "cpu", "cpu.cfs_quota_us").is_some()
}

/// The memory, in bytes, past which the kernel kills the process.
pub fn memory_limit() -> Option<u64> {
    lowest_here("memory.max", "memory", "memory.limit_in_bytes")
}

fn lowest_here(v2: &str, controller: &str, v1: &str) -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    lowest(&groups, Path::new("/sys/fs/cgroup"), v2, controller, v1)
}

/// The lowest number in a file of the process's groups and their ancestors. A group without a
/// limit has `max` or `-1` there.
fn lowest(groups: &str, root: &Path, v2: &str, controller: &str, v1: &str) -> Option<u64> {
    let paths = groups.lines().filter_map(|line| line.splitn(3, ':').nth(2));
    paths
        .flat_map(|path| Path::new(path.trim_start_matches('/')).ancestors())
        .flat_map(|group| {
            [
                root.join(group).join(v2),
                root.join(controller).join(group).join(v1),
            ]
        })
        .filter_map(|file| {
            fs::read_to_string(file)
                .ok()?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        })
        .min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_found_on_any_ancestor_in_both_versions() {
        for (file, groups, none, some) in [
            (
                "pod/cpu.max",
                "0::/pod/app\n",
                "max 100000\n",
                "50000 100000\n",
            ),
            (
                "cpu/pod/cpu.cfs_quota_us",
                "3:cpu,cpuacct:/pod/app\n",
                "-1\n",
                "50000\n",
            ),
            ("cpu.max", "0::/\n", "max 100000\n", "50000 100000\n"),
        ] {
            let root = tempfile::tempdir().unwrap();
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            for (text, limit) in [(none, None), (some, Some(50_000))] {
                fs::write(&file, text).unwrap();
                let found = lowest(groups, root.path(), "cpu.max", "cpu", "cpu.cfs_quota_us");
                assert_eq!(found, limit, "{}", file.display());
            }
        }
    }
}
