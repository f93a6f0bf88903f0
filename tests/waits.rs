//! A thread that waits in the kernel must not notice that it is traced, nor a tracer's coming and going.

mod common;

use std::fs;
use std::time::{Duration, Instant};

use common::*;

/// The waits are the subject here, so this test has to let time pass. A restart with the whole timeout, which is the
/// fault looked for, would add at least half of it.
#[test]
fn waits_are_neither_broken_nor_stretched() {
    const TIMEOUT: u64 = 4000;
    let run = |engine: &str, detach: bool| {
        let began = Instant::now();
        let mut target = ready("waits.c", &[&TIMEOUT.to_string()]);
        std::thread::sleep(Duration::from_millis(TIMEOUT / 2).saturating_sub(began.elapsed()));
        let mut tracer = Some(attach(rdtrace(["-qn", "waits*:::woke { @ = count(); }"]).engine(engine), target.pid()));
        (0..3).for_each(|_| target.step());
        tracer.take_if(|_| detach).map(|tracer| tracer.interrupt().success().to_owned());
        let waits = counts(target.finish().success());
        assert_eq!(waits.len(), 5);
        for (call, waited) in waits {
            let most = TIMEOUT * 3 / 2 - 100;
            assert!((TIMEOUT - 10..most).contains(&(waited as u64)), "{call} took {waited} ms on {engine}, {detach}");
        }
    };
    c("safety/waits.c", &[]);
    std::thread::scope(|scope| {
        for (engine, detach) in ENGINES.into_iter().flat_map(|engine| [(engine, false), (engine, true)]) {
            scope.spawn(move || run(engine, detach));
        }
    });
}

#[test]
fn a_wait_goes_on_though_another_thread_took_the_signal_that_woke_it() {
    for engine in ENGINES {
        let mut target = ready("stolen.c", &[]);
        let (call, waits) = (format!("/proc/{}/syscall", target.pid()), format!("{} ", libc::SYS_rt_sigtimedwait));
        wait_until("it waits", || fs::read_to_string(&call).unwrap().starts_with(&waits));
        let tracer = attach(rdtrace(["-qn", "stolen*:::woke { @ = count(); }"]).engine(engine), target.pid());
        target.send("");
        target.finish().success();
        assert_eq!(counts(tracer.finish().success())[""], 1);
    }
}

#[test]
fn no_ignored_signal_breaks_a_wait_as_tracing_begins_or_ends() {
    let mut target = ready("comings.c", &["signals"]);
    for _ in 0..40 {
        attach(rdtrace(["-qn", "comings*:::woke { @ = count(); }"]), target.pid()).interrupt().success();
        target.step();
    }
    target.finish().success();
}

#[test]
fn a_vfork_child_that_outlasts_the_request_to_stop_breaks_no_wait() {
    for engine in ENGINES {
        let mut target = ready("comings.c", &["vfork"]);
        for attaches_first in [true, false, true] {
            let trace = |pid| attach(rdtrace(["-qn", "comings*:::woke { @ = count(); }"]).engine(engine), pid);
            let tracer = attaches_first.then(|| trace(target.pid()));
            target.send("");
            target.wait_for("borrowed");
            tracer.unwrap_or_else(|| trace(target.pid())).interrupt().success();
            target.wait_for("ready");
        }
        target.finish().success();
    }
}
