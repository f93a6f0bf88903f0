//! `-h` and `-G`: programs are built with what they write, and then traced.

mod common;

use std::fs;

use common::*;
use tempfile::TempDir;

/// What `show.d` prints for `kinds.c` and for `older.c`.
const SHOWN: &str = "\
nothing
-1 255 -300 65535 -70000 4000000000 -5000000000 18000000000000000000
cord slice last
-4 abc 6 5 1
1 -2
1 2.50 0.25 4
1 7 10 12
";

const STRICT: &str = "-O2 -I. -Wall -Wextra -Wshadow -Wcast-qual -Werror -ffunction-sections -fdata-sections";
const LINK: &str = "-Wl,--fatal-warnings,--gc-sections";

/// A folder with a copy of the fixtures.
struct Project(TempDir);

impl Project {
    fn new() -> Project {
        let project = Project(scratch());
        command("cp").args(["-r", &fixture("provider/."), &project.path("")]).run().success();
        project
    }

    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.0.path().display())
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// Runs shell commands in the folder, with `$DTRACE` as makefiles have it.
    fn sh(&self, commands: &str) -> Output {
        let shell = command("sh").args(["-ec", commands]).env("DTRACE", env!("CARGO_BIN_EXE_rdtrace"));
        shell.current_dir(&self.0).run()
    }

    #[track_caller]
    fn assert_shows_every_kind(&self, program: &str) {
        assert_eq!(command(self.path(program)).run().success(), "enabled 0 0\n");
        for engine in ENGINES {
            let out = rdtrace(["-s", &self.path("show.d"), "-c", &self.path(program)]).engine(engine).run();
            assert!(out.success().contains("enabled 1 0\n"), "{out:?}");
            assert_eq!(out.stdout.replace("enabled 1 0\n", "").trim_end(), SHOWN.trim_end(), "{}", out.stderr);
        }
    }
}

#[test]
fn a_c_program_carries_its_own_signatures() {
    let project = Project::new();
    let build = "$DTRACE -h -s kinds.d; cc $STRICT -std=c89 -pedantic -Wno-long-long -fPIE -c kinds.c -o main.o
        $DTRACE -G -s kinds.d main.o; cc -pie $LINK main.o kinds.o -o kinds; strip kinds; rm kinds.d";
    project.sh(&build.replace("$STRICT", STRICT).replace("$LINK", LINK)).success();
    project.assert_shows_every_kind("kinds");

    let listing = rdtrace(["-lv", "-n", "kinds*:::", "-c", &project.path("kinds")]).run();
    for text in ["Every width, at 100% \"{quoted}\" \\ ??/ `<é>`.", "port_t", "struct node *", "slice_len"] {
        assert!(listing.success().contains(text), "no {text} in {}", listing.stdout);
    }
}

#[test]
fn a_header_needs_no_object_under_any_linker() {
    let project = Project::new();
    project.sh("$DTRACE -h -s kinds.d").success();
    for flags in ["-O0 -static", "-flto -fuse-ld=gold", "-fuse-ld=lld", "-xc++ -std=c++17 -Wold-style-cast"] {
        project.sh(&format!("cc {STRICT} {LINK} {flags} kinds.c -o kinds")).success();
        project.assert_shows_every_kind("kinds");
    }
}

#[test]
fn older_style_objects_link_unchanged() {
    let project = Project::new();
    project.write("types.d", "typedef short count_t;");
    for (compile, link) in [("-fPIE", "-pie"), ("-fPIE", "-fuse-ld=lld"), ("-flto", "-no-pie -flto")] {
        let build = format!(
            "cc {STRICT} {compile} -c older.c; cp older.o before.o; $DTRACE -64 -G -xnolibs -s types.d -s kinds.d -o glue.o older.o
             cmp older.o before.o; cc {link} {LINK} older.o glue.o -o older; readelf -lW older | grep 'STACK.* RW '"
        );
        project.sh(&build).success();
        project.assert_shows_every_kind("older");
    }
    let out = rdtrace(["-qn", "kinds*:::nothing { ustack(2); }", "-c", &project.path("older")]).run();
    assert!(stacks(out.success())[0].frames[0] == "older`main", "{out:?}");
}

#[test]
fn an_older_style_probe_is_in_the_function_that_fires_it() {
    let project = Project::new();
    project.write("shop.d", "provider shop { probe sold(int); probe lent(int); };");
    project.write(
        "shop.c",
        "void __dtrace_shop___sold(int), __dtrace_shop___lent(int);
         __attribute__((noipa)) void last(int n) { __dtrace_shop___sold(n); }
         int main(void) {
             void (*volatile lent)(int) = __dtrace_shop___lent;
             __dtrace_shop___sold(1), last(20), __dtrace_shop___sold(300), __dtrace_shop___lent(4), lent(50);
         }",
    );
    for flags in ["-pie -fPIE", "-no-pie -fno-pie", "-pie -fPIE -fno-plt"] {
        let build = format!("cc -O2 {flags} -c shop.c -o main.o; $DTRACE -G -s shop.d main.o; cc {flags} *.o -o shop");
        project.sh(&build).success();
        for engine in ENGINES {
            let trace = |probe| {
                let script = format!("{probe} {{ @[probefunc] = sum(arg0); }}");
                rows(rdtrace(["-qn", &script, "-c", &project.path("shop")]).engine(engine).run().success())
            };
            // A call through a pointer can be seen only in the stub.
            let all = [("last".into(), 20), ("__dtrace_shop___lent".into(), 54), ("main".into(), 301)];
            assert_eq!(trace("shop*:::"), all, "{flags}");
            assert_eq!(trace("shop*::last:sold"), [("last".into(), 20)], "{flags}");
        }
    }
}

#[test]
fn a_cxx_library_keeps_one_site_for_a_template() {
    let project = Project::new();
    let build = format!(
        "$DTRACE -h -s kinds.d
         for part in first second; do c++ {STRICT} -fPIC -DPART=$part -c library.cpp -o $part.o; done
         $DTRACE -G -s kinds.d first.o second.o; c++ -shared {LINK} first.o second.o kinds.o -o libkinds.so
         cc caller.c -L. -lkinds -Wl,-rpath,$PWD -o caller; readelf -n libkinds.so | grep -c 'Provider: kinds'"
    );
    assert_eq!(project.sh(&build).success(), "1\n");
    let script = "kinds*:::text-seen { @[probemod, args->word, args->slice] = count(); }";
    for engine in ENGINES {
        let out = rdtrace(["-qn", script, "-c", &project.path("caller")]).engine(engine).run();
        assert_eq!(rows(out.success()), [("libkinds.so apple ap".into(), 100), ("libkinds.so apricot ap".into(), 100)]);
    }
}

#[test]
fn gdb_stops_at_a_probe_and_raises_its_semaphore() {
    let project = Project::new();
    let session = format!(
        "$DTRACE -h -s kinds.d; cc {STRICT} {LINK} kinds.c -o kinds
         gdb -nx -batch -ex 'break -probe-stap kinds:nothing' -ex 'break -probe-stap kinds:numbers' -ex run -ex continue \
             -ex 'print $_probe_arg4' -ex continue ./kinds"
    );
    let out = project.sh(&session);
    assert!(out.success().contains("$1 = -70000\n") && out.stdout.contains("enabled 1 0\n"), "{out:?}");
}

#[test]
fn a_wrong_argument_does_not_compile() {
    let project = Project::new();
    project.sh("$DTRACE -h -s kinds.d").success();
    for (call, complaint) in [
        ("KINDS_NEVER_FIRED(\"text\")", "int-conversion"),
        ("KINDS_TEXT_SEEN(&number, \"\", 0, \"\")", "incompatible-pointer-types"),
        ("KINDS_NEVER_FIRED(1, 2)", "2 arguments"),
    ] {
        project.write("wrong.c", &format!("#include \"kinds.h\"\nvoid f(int number) {{ {call}; }}\n"));
        project.sh("cc -Werror -c wrong.c").exits(1).says(complaint);
    }
}

#[test]
fn a_preprocessed_provider_survives_the_renaming_that_makefiles_do() {
    let project = Project::new();
    project.write("types.h", "#define Oid unsigned int\n#define bool unsigned char\n");
    project.write("db.d", "#include <types.h>\nprovider db { probe NAME(Oid, bool, char *); };\n");
    let main = "int main(void) { TRACE_DB_ROW_READ(7, 1, \"x\"); return TRACE_DB_ROW_READ_ENABLED(); }";
    project.write("db.c", &format!("#include \"db.h\"\n#include \"db.h\"\n{main}\n"));
    let build = "$DTRACE -C -I. -DNAME=row__read -h -s db.d -o db.tmp; sed s/DB_/TRACE_DB_/ db.tmp >db.h
        cc -Wall -Werror db.c -o db; readelf -n db";
    assert!(project.sh(build).success().contains("Arguments: 4@"));
}

#[test]
fn the_check_that_configure_scripts_make_passes() {
    let project = Project::new();
    project.sh("echo 'BEGIN{}' >conftest.d; $DTRACE -G -s conftest.d -o conftest.o; readelf -h conftest.o").success();
}

#[test]
fn mistakes_are_explained_and_nothing_is_written() {
    let project = Project::new();
    project.sh("cc -c older.c").success();
    project.write("few.d", "provider kinds { probe nothing(); };");
    project.write("twins.d", "provider p { probe a__b(); probe a_b(); };");
    project.write("value.d", "struct s { int x; }; provider p { probe a(struct s); };");
    project.write("broken.d", "provider p {\n probe a(int;\n};");
    for (arguments, message) in [
        ("-h -s kinds.d older.o -o out", "belong to -G"),
        ("-G -s few.d older.o -o out", "older.o calls __dtrace_kinds___"),
        ("-G -s kinds.d older.o -o out", "give it a typedef"),
        ("-G -s kinds.d older.c -o out", "older.c is not an x86-64 object file"),
        ("-G -s kinds.d missing.o -o out", "cannot read missing.o"),
        ("-G -s kinds.d older.o -o ./older.o", "is an input too"),
        ("-h -s kinds.d -o no/out", "cannot write no/out"),
        ("-h -s twins.d -o out", "would both define P_A_B"),
        ("-h -s value.d -o out", "pass its address"),
        ("-h -s broken.d -o out", "broken.d:2"),
    ] {
        project.sh(&format!("$DTRACE {arguments}")).exits(1).says(message);
        assert!(!fs::exists(project.path("out")).unwrap(), "{arguments}");
    }
}

#[test]
fn a_provider_file_in_a_library_folder_names_the_arguments() {
    let project = Project::new();
    let main = "int main(void) { DTRACE_PROBE3(plain, got__key, \"abcdef\", 3, -1); }";
    project.write("plain.c", &format!("#include <sys/sdt.h>\n{main}\n"));
    project.sh("cc plain.c -o plain; mkdir lib").success();
    project.write(
        "lib/plain.d",
        "provider plain {\n/* On a get. */\nprobe got__key(char *key, int key_len, uint8_t n); };",
    );
    let common = ["-L", &project.path("lib"), "-c", &project.path("plain")];
    let script = r#"plain*:::got-key { printf("%s %s %d\n", args->key, copyinstr(arg0), args[2]); }"#;
    for engine in ENGINES {
        assert_eq!(rdtrace(["-qn", script]).args(common).engine(engine).run().success().trim_end(), "abc abc 255");
    }
    let listing = rdtrace(["-lvn", "plain*:::"]).args(common).run();
    assert!(listing.success().contains("On a get.") && listing.stdout.contains("key_len"), "{listing:?}");
}

#[test]
fn translated_arguments_go_through_the_librarys_translator() {
    let project = Project::new();
    let types = "typedef struct { int raw; } wire_t; typedef struct { int doubled; } info_t;";
    let probe = "provider net { probe got(wire_t *packet, char *peer) : (string peer, info_t *packet); };";
    let main = "typedef struct { int raw; } wire_t; int main(void) { wire_t wire = {21}; NET_GOT(&wire, \"far\"); }";
    project.write("net.d", &format!("{types} {probe}"));
    project.write("net.c", &format!("#include \"net.h\"\n{main}\n"));
    project.sh("$DTRACE -h -s net.d; cc net.c -o net; mkdir lib").success();
    project.write("lib/net.d", &format!("{types} translator info_t < wire_t *w > {{ doubled = 2 * w->raw; }};"));
    let script = r#"net*:::got { printf("%s %d\n", args[0], args->packet->doubled); }"#;
    let out = rdtrace(["-qn", script, "-L", &project.path("lib"), "-c", &project.path("net")]).run();
    assert_eq!(out.success().trim_end(), "far 42");
}

fn example(language: &str) -> String {
    let run = command(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/run")).arg(language);
    run.env("RDTRACE", env!("CARGO_BIN_EXE_rdtrace")).run().success().to_owned()
}

#[test]
fn the_c_example_accounts_for_every_order() {
    let out = example("c");
    assert!(
        out.contains("The shop took 6399650 cents.") && out.contains("coffee     6000 orders   3599400 cents"),
        "{out}"
    );
    assert_eq!(buckets(&out), [("1".into(), 3334), ("2".into(), 3333), ("3".into(), 3333)]);
}

#[test]
fn the_rust_example_accounts_for_every_lookup() {
    let out = example("rust");
    assert!(out.contains("or    1000 lookups     0 hits  1000 evictions"), "{out}");
}
