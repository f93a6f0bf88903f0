//! The profile of a thread that a timer wakes. It has a file of its own so that no other test keeps the CPUs busy, which would
//! take the thread out of step with the ticks.

mod common;

use common::*;

#[test]
fn a_thread_that_a_timer_keeps_in_step_with_the_tick_is_sampled_fairly_and_none_of_its_calls_is_cut_short() {
    let program = command_line([&c("profile/metronome.c", &[]), "400", "20000", "500"]);
    let out =
        without(libc::SYS_perf_event_open, &["-qn", "profile-997 { @[ustack()] = count(); }", "-c", &program]).run();
    let (stacks, rows) = (stacks(out.success()), rows(out.success()));
    let parts = ["mix", "encode", "fetch"];
    let samples = parts.map(|part| weight(&stacks, |stack| stack.frames.contains(&format!("metronome`{part}"))));
    let times = parts.map(|part| rows.iter().find(|row| row.0 == part).unwrap().1);
    let [sampled, used] = [samples, times].map(|all| all.map(|part| part * 100 / all.iter().sum::<i64>()));
    // Ticks alone give nearly every sample to one function.
    assert!(sampled.iter().zip(used).all(|(sampled, used)| (sampled - used).abs() <= 20), "{sampled:?} {used:?}");
}
