//! The scripts that the server runs. Each is atomic, and keeps to one group.

use std::sync::LazyLock;

pub use redis::Script;

/// Only what adds to a window is turned down by a server that is full. The rest makes room.
const MAY_RUN_WHEN_FULL: &str = "#!lua flags=allow-oom\n";
const NEEDS_ROOM: &str = "#!lua\n";

macro_rules! scripts {
    ($($name:ident = $flags:ident $(+ $file:literal)+;)*) => {
        $(pub static $name: LazyLock<Script> = LazyLock::new(|| {
            Script::new(&[$flags, $(include_str!(concat!("lua/", $file, ".lua"))),+].concat())
        });)*
    };
}

scripts! {
    PROBE = MAY_RUN_WHEN_FULL + "life" + "probe";
    FITNESS = MAY_RUN_WHEN_FULL + "fitness";
    BEAT = MAY_RUN_WHEN_FULL + "beat";
    LEASE = MAY_RUN_WHEN_FULL + "lease";
    AMEND = MAY_RUN_WHEN_FULL + "life" + "fence" + "amend";
    READ = MAY_RUN_WHEN_FULL + "life" + "fence" + "read";
    SAVE = MAY_RUN_WHEN_FULL + "life" + "fence" + "save";
    CLAIM = NEEDS_ROOM + "life" + "fence" + "shard" + "claim";
    LEARN = NEEDS_ROOM + "life" + "fence" + "shard" + "learn";
    HOLD = MAY_RUN_WHEN_FULL + "life" + "fence" + "shard" + "hold";
    KEYS = MAY_RUN_WHEN_FULL + "life" + "fence" + "shard" + "keys";
    MARK = NEEDS_ROOM + "life" + "fence" + "shard" + "marks" + "mark";
    MARK_WHEN_FULL = MAY_RUN_WHEN_FULL + "life" + "fence" + "shard" + "marks" + "mark";
    SETTLE = MAY_RUN_WHEN_FULL + "life" + "fence" + "shard" + "marks" + "settle";
    COVER = MAY_RUN_WHEN_FULL + "life" + "fence" + "shard" + "cover";
    SWEEP = MAY_RUN_WHEN_FULL + "life" + "fence" + "shard" + "sweep";
}
