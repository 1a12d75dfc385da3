//! What the process's cgroup, v1 or v2, allows and charges.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

/// cgroup v1 writes "no limit" as a number near `i64::MAX`.
const UNLIMITED: u64 = 1 << 62;

/// The limit on memory, if it is below the machine's.
pub fn memory_limit() -> Option<u64> {
    use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
    static FOUND: LazyLock<Option<u64>> = LazyLock::new(|| {
        let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
        let (only_this, nothing) = (ProcessesToUpdate::Some(&[pid]), ProcessRefreshKind::nothing());
        system.refresh_processes_specifics(only_this, false, nothing.without_tasks());
        system.refresh_memory();
        let limit = system.process(pid)?.cgroup_limits()?.total_memory;
        (limit < system.total_memory()).then_some(limit)
    });
    *FOUND
}

/// The file that says how much the sockets' buffers hold.
pub enum SocketBuffers {
    V1(PathBuf),
    V2(PathBuf),
}

impl SocketBuffers {
    /// `None` unless they are counted: v2 always does, and v1 once it has a limit for them.
    pub fn of_this_process() -> Option<Self> {
        Self::find(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
    }

    fn find(mount: &Path, memberships: &str) -> Option<Self> {
        let folder = |mount: &Path, controller: &str| {
            let path = memberships.lines().find_map(|line| Some(line.split_once(controller)?.1))?;
            // A container may have its own cgroup mounted as the root.
            [mount.join(path), mount.into()].into_iter().find(|it| it.join("memory.stat").exists())
        };
        let Some(v1) = folder(&mount.join("memory"), ":memory:/") else {
            return folder(mount, "0::/").map(|v2| Self::V2(v2.join("memory.stat")));
        };
        let limit = fs::read_to_string(v1.join("memory.kmem.tcp.limit_in_bytes")).ok()?;
        let is_counted = limit.trim().parse::<u64>().ok()? < UNLIMITED;
        is_counted.then(|| Self::V1(v1.join("memory.kmem.tcp.usage_in_bytes")))
    }

    pub fn bytes(&self) -> Option<usize> {
        let (file, label) = match self {
            Self::V1(usage) => (usage, ""),
            Self::V2(stat) => (stat, "sock "),
        };
        fs::read_to_string(file).ok()?.lines().find_map(|it| it.strip_prefix(label))?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(memberships: &str, files: &[(&str, &str)]) -> Option<usize> {
        let mount = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = mount.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        SocketBuffers::find(mount.path(), memberships)?.bytes()
    }

    #[test]
    fn v2_counts_buffers_in_a_container_and_on_a_host() {
        let files = [
            ("memory.stat", "anon 1\nsock_throttled 3\nsock 4096\nvmalloc 0\n"),
            ("system.slice/seawall.service/memory.stat", "anon 1\nsock 8192\n"),
        ];
        assert_eq!(bytes("0::/\n", &files), Some(4096));
        assert_eq!(bytes("0::/docker/1f\n", &files), Some(4096));
        assert_eq!(bytes("0::/system.slice/seawall.service\n", &files), Some(8192));
        assert_eq!(bytes("0::/\n", &[]), None);
    }

    #[test]
    fn v1_counts_buffers_only_under_a_limit_of_their_own() {
        let under = |limit| {
            let files = [
                ("memory/pod/memory.stat", ""),
                ("memory/pod/memory.kmem.tcp.limit_in_bytes", limit),
                ("memory/pod/memory.kmem.tcp.usage_in_bytes", "4096\n"),
            ];
            bytes("5:cpu:/\n4:memory:/pod\n0::/\n", &files)
        };
        assert_eq!(under("134217728\n"), Some(4096));
        assert_eq!(under("9223372036854771712\n"), None);
    }
}
