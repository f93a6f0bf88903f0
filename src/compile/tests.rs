//! D in, values out: the checker, the compiler and the VM together, with no process.

use std::collections::BTreeMap;
use std::sync::{Barrier, RwLock};

use crate::events::RawValue;
use crate::lang::{Environment, Settings, Source};
use crate::vm::testing::{MEMORY, TestHost, add_site};
use crate::vm::{Builtin, Deltas, Fault, GlobalStore, Host, Linker, Name, Need, Record, Request, ThreadStore};

use super::*;

/// A script whose clauses are on the probes `a`, `b` and `ERROR`.
struct Script {
    layouts: Vec<RecordLayout>,
    linker: Linker,
    a: u32,
    b: u32,
}

impl Script {
    fn new(text: &str) -> Script {
        let (mut environment, mut compiler) = (Environment::default(), Compiler::default());
        let settings = &mut Settings { destructive: true, ..Settings::default() };
        let program = environment.check(&Source::new("test", text), settings).unwrap_or_else(|error| panic!("{error}"));
        let compile = |(id, clause)| compiler.clause(id, clause, environment.aggregations(), &Options::default());
        let compiled: Vec<_> = (0..).zip(&program.clauses).map(compile).map(|result| result.unwrap()).collect();
        let on = |name: &str| -> Vec<_> {
            let clauses =
                program.clauses.iter().zip(&compiled).filter(|(clause, _)| clause.descriptions[0].name == name);
            clauses.map(|(_, compiled)| &compiled.code).collect()
        };
        let mut linker = Linker::default();
        let [a, b] = ["a", "b"].map(|name| add_site(&mut linker, &on(name), &on("ERROR"), &[(4, 5)]));
        Script { layouts: compiled.into_iter().map(|compiled| compiled.layout).collect(), linker, a, b }
    }

    fn fire(&self, host: &mut TestHost, site: u32, arguments: &[u64]) {
        host.registers[..arguments.len()].copy_from_slice(arguments);
        host.fire(&self.linker, site);
    }

    /// Every value recorded since the last call, and every fault.
    fn output(&self, host: &mut TestHost) -> String {
        host.drain();
        let mut words = Vec::new();
        for record in std::mem::take(&mut host.records) {
            let Record { clause, fault, mut data, .. } = Record::parse(&record).unwrap();
            words.extend(fault.map(|at| format!("<{:?} {:#x} in {}>", at.fault.kind, at.fault.value, at.statement)));
            while !data.is_empty() {
                let mut values = Vec::new();
                self.layouts[clause as usize].read(&mut data, &mut values).unwrap();
                words.extend(values.into_iter().map(|value| match value {
                    RawValue::Int(value, int) if int.signed => (value as i64).to_string(),
                    RawValue::Int(value, _) => value.to_string(),
                    RawValue::String(bytes) | RawValue::Bytes(bytes) => format!("'{}'", bytes.escape_ascii()),
                    other => format!("{other:?}"),
                }));
            }
        }
        words.join(" ")
    }
}

fn with_host(test: impl FnOnce(&mut TestHost)) {
    test(&mut TestHost::new(&ThreadStore::default(), &GlobalStore::default()));
}

/// Fires `a` once. `arg0` points to a string, and so does `arg4`, whose length is `arg5`.
#[track_caller]
fn check(text: &str, expected: &str) {
    let (script, mut output) = (Script::new(text), String::new());
    with_host(|host| {
        host.memory = b"hello\0java/lang/Objectjunk".to_vec();
        script.fire(host, script.a, &[MEMORY, 7, -3i64 as u64, 0, MEMORY + 6, 16]);
        output = script.output(host);
    });
    assert_eq!(output, expected, "{text}");
}

#[track_caller]
fn check_values(cases: &[(&str, &str)]) {
    for (expression, expected) in cases {
        check(&format!("a {{ trace({expression}); }}"), expected);
    }
}

#[test]
fn arithmetic() {
    check_values(&[
        ("arg1 / arg2", "-2"),
        ("arg2 % 2", "-1"),
        ("(uint32_t)arg2 / 2", "2147483646"),
        ("(uint8_t)arg2 >> 1", "126"),
        ("arg2 >> 1", "-2"),
        ("~(uint32_t)arg1", "4294967288"),
        ("(uint64_t)arg2 > arg1", "1"),
        ("arg2 > arg1 || !arg3 && arg1 ^^ arg3", "1"),
        ("arg3 ? 1 / arg3 : arg1 - 10", "-3"),
        ("1 / arg3", "<DivideByZero 0x0 in 1>"),
        ("htons(arg1)", "1792"),
    ]);
    check("uint8_t n; a { n = 255; trace(n++); trace(n); trace(n -= 2); n /= 2; trace(n); }", "255 0 254 127");
    check("char v[int]; a { v[1] = 127; trace(++v[1]); v[1] *= 2; trace(v[1]); trace(v[2]--); }", "-128 0 0");
}

#[test]
fn strings() {
    check_values(&[
        ("copyinstr(arg0)", "'hello'"),
        ("copyinstr(arg0, 2)", "'he'"),
        ("copyinstr(arg4)", "'java/lang/Object'"),
        ("copyinstr(arg4 + 1)", "<BadAddress 0x10001a in 1>"),
        ("stringof(copyin(arg4, 8))", "'java/lan'"),
        ("strjoin(probemod, strjoin(\":\", execname))", "'module:target'"),
        ("toupper(substr(copyinstr(arg4), -6, -2))", "'OBJE'"),
        ("substr(\"abc\", 1, -5)", "''"),
        ("rindex(copyinstr(arg4), \"/\")", "9"),
        ("strrchr(copyinstr(arg4), '/')", "'/Object'"),
        ("strstr(copyinstr(arg0), \"x\") == NULL", "1"),
        ("copyinstr(arg4) < \"java/lang/Objects\"", "1"),
        ("dirname(\"a//b/\")", "'a'"),
        ("basename(\"//\")", "'/'"),
        ("cleanpath(\"../a/./..//../b/...\")", "'../../b/...'"),
        ("lltostr(arg2)", "'-3'"),
        ("lltostr(255, 16)", "'0xff'"),
        ("lltostr(8, 8)", "'010'"),
        ("lltostr(arg1, arg3)", "<IllegalOperation 0x0 in 1>"),
        ("strtoll(\" -0x1fz\", 16)", "-31"),
    ]);
    check(
        "a { trace(strtok(\",a,,b\", \",\")); trace(strtok(NULL, \",\")); trace(strtok(NULL, \",\") == NULL); }",
        "'a' 'b' 1",
    );
    check(
        "a { self->s = \"abcdefghijk\"; trace(self->s = substr(self->s, 1)); self->s[2] = 0; trace(self->s); }",
        "'bcdefghijk' 'bc'",
    );
    check(
        "self string s; this string t; a { trace(self->s == \"\"); trace(this->t == NULL); trace(this->t); }",
        "1 1 ''",
    );
}

#[test]
fn json() {
    let text = r#"{\"a\": [1, {\"b\": \"x\\\"}\"}, [true]], \"c\": -1.5e3, \"d\": {}, \"e\": tru, \"f\": 1}"#;
    let found = [("a[0]", "'1'"), ("a[1].b", r#"'x\\\"}'"#), ("a[2]", "'[true]'"), ("c", "'-1.5e3'"), ("d", "'{}'")];
    for (path, expected) in found {
        check(&format!("a {{ trace(json(\"{text}\", \"{path}\")); }}"), expected);
    }
    for path in ["a[3]", "a.b", "c.x", "d.x", "e", "f", "g", ""] {
        check(&format!("a {{ trace(json(\"{text}\", \"{path}\") == NULL); }}"), "1");
    }
}

#[test]
fn addresses_read_as_the_standard_library_writes_them() {
    let script = Script::new("a { trace(inet_ntop(AF_INET6, copyin(arg0, 16))); trace(inet_ntoa(copyin(arg0, 4))); }");
    let mut random = fastrand::Rng::with_seed(4);
    with_host(|host| {
        for _ in 0..500 {
            let groups = [(); 8].map(|()| [0, 0, 0, 0xffff, random.u16(1..)][random.usize(..5)]);
            let address = std::net::Ipv6Addr::from(groups);
            let [a, b, c, d, .., w, x, y, z] = address.octets();
            host.memory = address.octets().to_vec();
            script.fire(host, script.a, &[MEMORY]);
            let compatible = groups[..6] == [0; 6] && (groups[6] != 0 || groups[7] > 1);
            let expected = if compatible { format!("::{w}.{x}.{y}.{z}") } else { address.to_string() };
            assert_eq!(script.output(host), format!("'{expected}' '{a}.{b}.{c}.{d}'"));
        }
    });
}

#[test]
fn inet_ntoa6_gives_a_mapped_address_as_ipv4() {
    let bytes = "p = (uint8_t *)alloca(16); p[10] = p[11] = 255; p[12] = 127; p[15] = 1;";
    check(
        &format!("a {{ {bytes} trace(inet_ntoa6((void *)p)); p[0] = 1; trace(inet_ntoa6((void *)p)); }}"),
        "'127.0.0.1' '100::ffff:7f00:1'",
    );
}

#[test]
fn structures_and_scratch() {
    let point = "struct p { int x; string s; char c; }; struct p v[int], g;";
    check(
        &format!(
            "{point} a {{ v[1].c = 3; v[1].s = \"hi\"; g = v[1]; v[1] = 0; trace(g.s); trace(g.c); trace(v[1].c); }}"
        ),
        "'hi' 3 0",
    );
    check("a { this->p = (char *)copyin(arg0, 5); } a { this->p[1] = 'a'; trace(stringof(this->p)); }", "'hallo'");
    check("a { p = (char *)alloca(8); copyinto(arg0, 4, p); bcopy(p, p + 1, 4); trace(stringof(p)); }", "'hhell'");
    check("a { *(char *)arg0 = 1; }", "<BadAddress 0x100000 in 1>");
    check("int n[2]; a { n[arg1] = 1; }", "<BadIndex 0x7 in 1>");
    check("a { tracemem(arg0, 3); }", "'hel'");
}

#[test]
fn a_fault_drops_the_record_and_fires_error() {
    let text =
        "a { trace(1); trace(copyinstr(8)); } a { trace(2); } ERROR { trace(probename); trace(arg2); trace(arg5); }";
    check(text, "<BadAddress 0x8 in 2> 'ERROR' 2 8 2");
    check(
        "a /1 / arg3/ {} ERROR { trace(1 / arg0); } a { trace(2); }",
        "<DivideByZero 0x0 in 0> <DivideByZero 0x0 in 1> 2",
    );
    check("a { if (arg3) { exit(1); } } a { exit(2); trace(3); } a { trace(4); }", "2 3");
}

#[test]
fn clause_locals_start_each_firing_as_zero_and_thread_locals_do_not() {
    let script = Script::new(
        "a /arg0/ { this->n = 5; this->s = \"x\"; self->n++; } a { trace(this->n); trace(this->s); trace(self->n); }",
    );
    with_host(|host| {
        [1, 0].into_iter().for_each(|argument| script.fire(host, script.a, &[argument]));
        assert_eq!(script.output(host), "5 'x' 1 0 '' 1");
        ThreadStore::default().copy_variables_to(host.thread);
        script.fire(host, script.a, &[0]);
        assert_eq!(script.output(host), "0 '' 0");
    });
}

#[test]
fn a_cut_string_and_a_dropped_record_are_counted() {
    let script = Script::new("a { trace(strlen(copyinstr(arg0))); }");
    with_host(|host| {
        host.memory = [vec![b'x'; 4097], vec![0]].concat();
        [MEMORY, MEMORY + 1].into_iter().for_each(|address| script.fire(host, script.a, &[address]));
        assert_eq!(script.output(host), "4096 4096");
        assert_eq!(host.thread.take_drops().cut_strings, 1);
        host.stalled = true;
        (0..20_000).for_each(|_| script.fire(host, script.a, &[MEMORY + 4097]));
        let (kept, dropped) = (script.output(host).split(' ').count() as u64, host.thread.take_drops().records);
        assert!(dropped > 0 && kept + dropped == 20_000, "{kept} kept, {dropped} dropped");
    });
}

#[test]
fn the_first_aggregation_may_be_a_plain_count() {
    let script = Script::new("a { @ = count(); }");
    with_host(|host| {
        (0..3).for_each(|_| script.fire(host, script.a, &[]));
        host.drain();
        assert_eq!(Deltas::parse(&host.deltas.take()).map(|delta| delta.data[0]).collect::<Vec<_>>(), [3]);
    });
}

#[test]
fn aggregations_are_exact_across_full_tables() {
    let script =
        Script::new("a { @n[lltostr(arg0), arg0 % 2] = count(); @low[arg0] = min(arg1); @all = stddev(arg1); }");
    with_host(|host| {
        let mut random = fastrand::Rng::with_seed(5);
        let (mut expected, mut squares) = (BTreeMap::new(), 0u128);
        for _ in 0..40_000 {
            let (key, value) = (random.u64(..30_000), random.i64(..) >> 20);
            script.fire(host, script.a, &[key, value as u64]);
            let (count, low) = expected.entry(key).or_insert((0, i64::MAX));
            (*count, *low, squares) = (*count + 1, value.min(*low), squares + u128::from(value.unsigned_abs()).pow(2));
        }
        host.drain();
        let (bytes, mut found) = (host.deltas.take(), BTreeMap::<u64, (u64, i64)>::new());
        for delta in Deltas::parse(&bytes) {
            let key = |repr| RawValue::read(repr, &mut { delta.key });
            match (delta.aggregation, key(tree::Repr::String), key(tree::Repr::Stack)) {
                (0, Some(RawValue::String(text)), _) => {
                    found.entry(str::from_utf8(text).unwrap().parse().unwrap()).or_default().0 = delta.data[0];
                }
                (1, _, Some(RawValue::Stack(key))) => found.entry(key).or_default().1 = delta.data[0] as i64,
                _ => assert_eq!(
                    [delta.data[0], delta.data[3], delta.data[4]],
                    [40_000, squares as u64, (squares >> 64) as u64]
                ),
            }
        }
        assert!(found == expected);
    });
}

#[test]
fn arrays_keep_their_elements_as_they_grow_and_are_swept() {
    for scope in ["", "self->"] {
        let script = Script::new(&format!(
            "a {{ {scope}n[arg0] = arg1; {scope}s[arg0, \"k\"] = arg1 ? lltostr(arg1) : NULL; }}
             b {{ trace({scope}n[arg0]); trace({scope}s[arg0, \"k\"] != NULL ? strtoll({scope}s[arg0, \"k\"]) : 0); }}"
        ));
        with_host(|host| {
            let (mut random, mut expected) = (fastrand::Rng::with_seed(6), vec![0; 4000]);
            for _ in 0..20_000 {
                let (key, value) =
                    (random.usize(..4000), if random.bool() { 0 } else { random.u64(..) >> random.u32(1..64) });
                script.fire(host, script.a, &[key as u64, value]);
                expected[key] = value;
            }
            let (thread, globals) = (ThreadStore::default(), GlobalStore::default());
            host.thread.copy_variables_to(&thread);
            host.globals.copy_to(&globals, &vm::Private).unwrap();
            let copy = &mut TestHost::new(&thread, &globals);
            (0..4000).for_each(|key| script.fire(copy, script.b, &[key]));
            assert!(script.output(copy) == expected.iter().map(|n| format!("{n} {n}")).collect::<Vec<_>>().join(" "));
            assert_eq!(host.thread.take_drops(), Default::default());
        });
    }
}

#[test]
fn stores_past_dynvarsize_are_counted_and_freed_room_is_used_again() {
    let script = Script::new("a { v[arg0] = arg1; } b /v[arg0]/ { kept++; } b /arg0 == 0/ { trace(kept); }");
    with_host(|host| {
        host.dynvarsize = 0;
        (1..=5000).for_each(|key| script.fire(host, script.a, &[key, 1]));
        (0..=5000).rev().for_each(|key| script.fire(host, script.b, &[key]));
        let (kept, dropped) = (script.output(host).parse::<u64>().unwrap(), host.thread.take_drops().dynamic_variables);
        assert!(dropped > 0 && kept + dropped == 5000, "{kept} kept, {dropped} dropped");
        (1..=5000).for_each(|key| script.fire(host, script.a, &[key, 0]));
        (10_000..12_000).for_each(|key| script.fire(host, script.a, &[key, 1]));
        assert_eq!(host.thread.take_drops(), Default::default());
    });
}

#[test]
fn an_element_that_nearly_fills_a_table_gets_room() {
    for size in (130_900..131_072).step_by(8) {
        let clause = "a { self->v[1].c[0] = 5; trace((int)self->v[1].c[0]); }";
        let script = Script::new(&format!("struct big {{ char c[{size}]; }}; self struct big v[int]; {clause}"));
        with_host(|host| {
            script.fire(host, script.a, &[]);
            assert_eq!(script.output(host), "5", "{size}");
        });
    }
}

#[test]
fn a_threads_arrays_hold_a_hundred_thousand_elements() {
    let script = Script::new("a { self->v[arg0] = arg0; } b { trace(self->v[arg0]); }");
    with_host(|host| {
        (1..=100_000).for_each(|key| script.fire(host, script.a, &[key]));
        script.fire(host, script.b, &[100_000]);
        assert_eq!((script.output(host).as_str(), host.thread.take_drops()), ("100000", Default::default()));
    });
}

/// A thread that holds `world` to read while it fires, so that one that compacts runs alone.
struct Racer<'a> {
    world: &'a RwLock<()>,
    firing: Option<std::sync::RwLockReadGuard<'a, ()>>,
    globals: &'a GlobalStore,
    thread: &'a ThreadStore,
    key: u64,
}

impl Host for Racer<'_> {
    fn register(&mut self, _: u8) -> u64 {
        self.key
    }

    fn read(&mut self, address: u64, _: &mut [u8]) -> std::result::Result<(), u64> {
        Err(address)
    }

    fn read_string(&mut self, address: u64, _: usize, _: &mut [u8]) -> std::result::Result<usize, u64> {
        Err(address)
    }

    fn builtin(&mut self, _: Builtin) -> u64 {
        1
    }

    fn name(&mut self, _: Name, _: &mut [u8]) -> usize {
        0
    }

    fn make_room(&mut self, need: Need, bytes: usize) -> bool {
        if need != Need::GlobalArrays {
            return self.thread.make_room(need, bytes, 0, &vm::Private).is_ok();
        }
        self.firing = None;
        let compact = |_alone| self.globals.compact(bytes, vm::DEFAULT_DYNVARSIZE, &vm::Private).is_ok();
        let made = self.world.write().map(compact).unwrap();
        self.firing = self.world.read().ok();
        made
    }

    fn ask(&mut self, _: Request) -> std::result::Result<u64, Fault> {
        Ok(0)
    }
}

#[test]
fn threads_count_exactly_in_globals() {
    let script = Script::new(
        "a { n[arg0]++; s[arg0] = lltostr(arg0); total++; } b /n[arg0] == 4 && s[arg0] == lltostr(arg0)/ { right++; } b /arg0 == 0/ { trace(right); trace(total); }",
    );
    let (globals, world, start) = (&GlobalStore::default(), &RwLock::new(()), Barrier::new(4));
    globals.fit(script.linker.sizes(), &vm::Private).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let (thread, _) = (ThreadStore::default(), start.wait());
                thread.fit(script.linker.sizes(), &vm::Private).unwrap();
                for key in 0..10_000 {
                    let racer = &mut Racer { world, firing: world.read().ok(), globals, thread: &thread, key };
                    vm::fire(racer, &thread, globals, script.linker.site(script.a).unwrap());
                }
            });
        }
    });
    let thread = ThreadStore::default();
    let host = &mut TestHost::new(&thread, globals);
    (0..10_000).rev().for_each(|key| script.fire(host, script.b, &[key]));
    assert_eq!(script.output(host), "10000 40000");
}

#[test]
fn copyout_asks_for_no_more_than_it_was_told() {
    let script = Script::new("a { copyoutstr(\"abc\", arg0, 10); copyoutstr(\"abc\", arg0, 2); }");
    with_host(|host| {
        script.fire(host, script.a, &[MEMORY]);
        let written = host.requests.iter().map(|request| match *request {
            Request::CopyOut { address: MEMORY, data } => host.thread.bytes(data),
            _ => None,
        });
        assert_eq!(written.flatten().collect::<Vec<_>>(), [&b"abc\0"[..], b"ab"]);
    });
}

#[test]
fn a_predicate_and_a_sum_take_no_spare_instruction() {
    let mut environment = Environment::default();
    let source = Source::new("test", "a /arg2 > 5/ { @[arg1] = sum(arg0); }");
    let program = environment.check(&source, &mut Settings::default()).unwrap();
    let compiled = Compiler::default().clause(0, &program.clauses[0], environment.aggregations(), &Options::default());
    expect_test::expect![[r#"
        INSN STMT OPERATION
           0    0 Argument            r1, arg2
           1    0 JumpLessOrEqual     r1, 5, -> 5
           2    1 Argument            r1, arg1
           3    1 Argument            r2, arg0
           4    1 AggregateByInteger  r2, #0[r1] Sum, r0
           5    1 End
    "#]]
    .assert_eq(&compiled.unwrap().code.to_string());
}
