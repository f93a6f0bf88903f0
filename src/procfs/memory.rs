//! How much memory a process can still take before the kernel has to kill something.

use std::fs;
use std::path::Path;

use super::Fields;

/// For version 2 and version 1 of cgroups: where the hierarchy is mounted, the files of the limit and of the use, and
/// the line of `memory.stat` that counts the cache which the kernel can drop.
const HIERARCHIES: [[&str; 4]; 2] = [
    ["/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file "],
    ["/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "],
];

/// Version 1 shows a number above this for a group that has no limit.
const UNLIMITED: u64 = 1 << 62;

/// The bytes that are free in the machine or in the tightest of the process's cgroups, whichever is less.
pub fn available(pid: i32) -> Option<u64> {
    let machine = fs::read_to_string("/proc/meminfo").ok().and_then(|text| Fields(text).get::<u64>("MemAvailable"));
    let groups = super::read(pid, "cgroup").unwrap_or_default();
    let rooms = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let version =
            if controllers.is_empty() { 0 } else { controllers.split(',').any(|it| it == "memory").then_some(1)? };
        let [mount, files @ ..] = HIERARCHIES[version];
        least_room(Path::new(mount), Path::new(path.trim_start_matches('/')), files)
    });
    rooms.chain(machine.map(|kilobytes| kilobytes << 10)).min()
}

/// A limit holds for all the groups below it. In a container, only the root of the mount may exist.
fn least_room(mount: &Path, group: &Path, [limit, used, cache]: [&str; 3]) -> Option<u64> {
    let room = |group: &Path| {
        let read = |file| fs::read_to_string(mount.join(group).join(file)).ok();
        let number = |file| read(file)?.trim().parse::<u64>().ok();
        let limit = number(limit).filter(|&limit| limit < UNLIMITED)?;
        let cache = read("memory.stat")?.lines().find_map(|line| line.strip_prefix(cache)?.parse().ok());
        Some(limit.saturating_sub(number(used)?.saturating_sub(cache.unwrap_or(0))))
    };
    group.ancestors().filter_map(room).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_counts_and_its_cache_is_free() {
        let mount = tempfile::tempdir().unwrap();
        for (group, limit, used) in [("a", "1000", 700), ("a/b", "max", 500), ("a/b/c", "5000", 100)] {
            let folder = mount.path().join(group);
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join("memory.max"), format!("{limit}\n")).unwrap();
            fs::write(folder.join("memory.current"), format!("{used}\n")).unwrap();
            fs::write(folder.join("memory.stat"), "anon 5\ninactive_file 50\n").unwrap();
        }
        let [_, files @ ..] = HIERARCHIES[0];
        assert_eq!(least_room(mount.path(), Path::new("a/b/c"), files), Some(350));
    }
}
