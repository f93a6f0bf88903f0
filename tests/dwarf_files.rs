//! DWARF in each of the places and forms in which it is shipped, and damaged.

mod common;

use std::fs;
use std::path::Path;

use common::*;

/// It needs a type from another unit, calls that are inlined in two, a global and a line.
const SCRIPT: &str = r#"pid$target:a.out:serve:entry { @a = sum(args->order->shelf->row + args->count + a.out`shop.most); }
    pid$target:a.out:tax:entry { @b = count(); }
    pid$target:a.out:"shop.c:22":line { @c = sum(args->price); }"#;

/// Runs shell commands in `folder`, where `$SOURCES` are the sources of the shop.
fn make(folder: &Path, commands: &str) {
    let sources = format!("{} {}", fixture("dwarf/shop.c"), fixture("dwarf/stock.c"));
    command("sh").args(["-ec", commands]).env("SOURCES", sources).current_dir(folder).run().success();
}

fn trace(folder: &Path) -> Cmd {
    let shop = command_line([folder.join("shop").to_str().unwrap(), "once"]);
    rdtrace(["-qn", SCRIPT, "-c", &shop]).env("DEBUGINFOD_CACHE_PATH", folder.join("cache"))
}

#[test]
fn every_form_gives_the_same_answers() {
    let split_off = "objcopy --only-keep-debug --compress-debug-sections shop shop.debug; strip shop";
    let by_id = "id=cache/$(readelf -n shop | sed -n 's/.*Build ID: //p'); mkdir -p $id; mv shop.debug $id/debuginfo";
    let shared = "gcc -O2 -g -o shop $SOURCES; gcc -O1 -g -o other $SOURCES; dwz -m shared.debug shop other";
    let ways = [
        "gcc -O2 -gdwarf-4 -no-pie -o shop $SOURCES",
        "clang -O2 -gdwarf-4 -o shop $SOURCES",
        "gcc -O2 -g -gz -o shop $SOURCES",
        "gcc -O2 -g -gz=zlib-gnu -o shop $SOURCES",
        "gcc -O2 -g -o shop $SOURCES; objcopy --compress-debug-sections=zstd shop",
        "gcc -O2 -g -flto -o shop $SOURCES",
        "gcc -O2 -g -ffunction-sections -Wl,--gc-sections -fuse-ld=lld -o shop $SOURCES",
        "gcc -O2 -g -gsplit-dwarf -o shop $SOURCES",
        "gcc -O2 -gdwarf-4 -gsplit-dwarf -o shop $SOURCES; dwp -e shop; rm *.dwo",
        "clang -O2 -g -gsplit-dwarf -c $SOURCES; clang -o shop *.o",
        "clang -O2 -g -gsplit-dwarf -c $SOURCES; clang -o shop *.o; llvm-dwp -e shop -o shop.dwp; rm *.dwo",
        shared,
        &shared.replace("dwz", "dwz --dwarf-5"),
        &format!("gcc -O2 -g -o shop $SOURCES; {split_off}; objcopy --add-gnu-debuglink=shop.debug shop"),
        &format!("gcc -O2 -g -o shop $SOURCES; {split_off}; {by_id}"),
    ];
    for way in ways {
        let folder = scratch();
        make(folder.path(), way);
        let out = trace(folder.path()).run();
        assert_eq!(Vec::from_iter(out.stdout.split_whitespace()), ["1305", "60", "6500"], "{way}: {}", out.stderr);
    }
}

#[test]
fn a_file_that_is_missing_or_stale_is_named() {
    let ways = [
        ("gcc -O2 -g -gsplit-dwarf -o shop $SOURCES; rm *.dwo", "shop.dwo"),
        (
            "gcc -O2 -g -gsplit-dwarf -o shop $SOURCES; mv shop old; gcc -O1 -g -gsplit-dwarf -o shop $SOURCES; mv old shop",
            "shop.dwo",
        ),
        ("gcc -O2 -g -o shop $SOURCES; cp shop other; dwz -m shared.debug shop other; rm shared.debug", "shared.debug"),
        ("gcc -O2 -g1 -o shop $SOURCES", "-g1"),
    ];
    for (way, words) in ways {
        let folder = scratch();
        make(folder.path(), way);
        trace(folder.path()).run().exits(1).says(words);
    }
}

/// The offset and the size of each section of DWARF in a file.
fn debug_sections(path: &Path) -> Vec<(usize, usize)> {
    let section = |line: &str| {
        let words = Vec::from_iter(line[line.find(".debug_")?..].split_whitespace());
        usize::from_str_radix(words[3], 16).ok().zip(usize::from_str_radix(words[4], 16).ok())
    };
    command("readelf").arg("-SW").arg(path).run().success().lines().filter_map(section).collect()
}

#[test]
fn damage_gives_an_error_or_an_answer_and_spares_the_program() {
    let rounds = std::env::var("DWARF_ROUNDS").map_or(40, |rounds| rounds.parse().unwrap());
    let (mut random, mut refusals) = (fastrand::Rng::with_seed(20), 0);
    for compiler in ["gcc", "clang"] {
        let folder = scratch();
        make(folder.path(), &format!("{compiler} -O2 -g -o whole $SOURCES; cp whole shop"));
        let (whole, sections) =
            (fs::read(folder.path().join("whole")).unwrap(), debug_sections(&folder.path().join("whole")));
        for round in 0..rounds {
            let (mut bytes, (offset, size)) = (whole.clone(), sections[round % sections.len()]);
            for _ in 0..1 << random.u32(..6) {
                bytes[offset + random.usize(..size)] = *random.choice(&[0, 1, 0x7f, 0x80, 0xff, round as u8]).unwrap();
            }
            // Written by another process: a descriptor of ours, inherited by a concurrent fork, would make exec fail.
            command("sh").args(["-c", "cat > shop"]).current_dir(folder.path()).stdin(bytes).run().success();
            let out = trace(folder.path()).run();
            let is_sound = [0, 1].contains(&out.code)
                && ["panicked", "signal", "helper", "a bug"].iter().all(|it| !out.stderr.contains(it));
            assert!(is_sound && (out.code == 0 || out.stderr.contains("error")), "{compiler}, round {round}: {out:?}");
            refusals += usize::from(out.stderr.contains("damaged"));
        }
    }
    assert!(refusals > 5, "only {refusals} runs said that the DWARF is damaged");
}
