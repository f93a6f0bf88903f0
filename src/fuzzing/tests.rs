//! The fuzz targets on seeded inputs, and the agent's interpreter against the tracer's on random scripts.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::vm::EACH_CLAUSE;

fn pick(random: &mut Rng, choices: &str) -> String {
    random.choice(choices.split(" | ").collect::<Vec<_>>()).unwrap().to_owned()
}

/// Fills each `%` of a template with an integer, and each `$` with a string.
fn expand(random: &mut Rng, template: &str, depth: u32) -> String {
    let simple = "arg1 | arg2 | arg3 | (int)arg2 | self->t | self->depth | this->x | g | timestamp | 0 | 3 | -1";
    let compound = "(% + %) | (% - %) | (% * %) | (% / %) | (% & %) | (% >> 2) | (% < %) | (% ? % : %) | strlen($) \
        | self->a[%] | self->a[self->depth] | ga[%] | (timestamp - self->t) | *(int *)copyin(arg0, 4)";
    let strings = "copyinstr(arg0) | copyinstr(arg4) | copyinstr(arg0, 9) | probefunc | \"text\" | substr($, 1, 5)";
    let fill = |character| {
        let choices = match character {
            '%' if depth < 2 && random.u8(..3) == 0 => compound,
            '%' => simple,
            '$' => strings,
            other => return other.to_string(),
        };
        let choice = pick(random, choices);
        expand(random, &choice, depth + 1)
    };
    template.chars().map(fill).collect()
}

fn random_script(random: &mut Rng) -> String {
    let predicates =
        "1 | 1 | % | self->t | arg1 == 1 | arg1 != 1 | arg1 < 2 | arg1 <= 1 | arg1 > 1 | arg1 >= 2 | $ != $";
    let statements = "@a = count() | @b[arg1] = count() | @c[copyinstr(arg0)] = count() | @c[copyinstr(arg4)] = count() \
        | @d[copyinstr(arg0)] = sum(%) | @e = quantize(arg2) | @e = quantize(%) | @f[%] = sum(%) | @g[$, %] = max(%) \
        | @h[$] = avg(%) | @i[%] = lquantize(%, 0, 9) | self->t = timestamp | self->t = % | self->depth++ | self->depth-- \
        | self->a[self->depth] = % | self->a[%] += % | this->x = % | g += % | ga[%] = % | trace(%) | trace($) \
        | @j[probefunc] = count() | @f[arg1] = sum(arg2) | @e = quantize(timestamp - self->t); self->t = 0 \
        | @k[$] = quantize(timestamp - self->t); self->t = 0";
    let mut script = "self long t, depth, a[long]; this long x; long g, ga[long];\n".to_owned();
    for _ in 0..random.usize(1..5) {
        let body: Vec<_> = (0..random.usize(1..4)).map(|_| pick(random, statements)).collect();
        let clause = format!("a /{}/ {{ {}; }}\n", pick(random, predicates), body.join("; "));
        script += &expand(random, &clause, 0);
    }
    script
}

#[test]
fn the_agent_and_the_tracer_agree_on_random_scripts() {
    let (mut handlers, mut scans, mut scripts) = (BTreeSet::new(), 0, 0);
    for seed in 0..300 {
        let text = random_script(&mut Rng::with_seed(seed));
        // The checker refuses a division by a constant zero.
        let Some((_, linker, site)) = link(text.as_bytes()) else { continue };
        println!("{text}");
        let (_, followed) = agreement::check(&linker, site, Reference::Independent, 24, |host, firing| {
            let random = &mut Rng::with_seed(seed << 8 | firing as u64);
            // The strings stay at their addresses while their characters and lengths change, which hints must notice.
            host.memory = b"a name of some length, and another one".repeat(2);
            host.memory[[3, 7, 8, 16][random.usize(..4) * usize::from(random.bool())]] = 0;
            host.memory[random.usize(..76)] ^= 1;
            let (pointer, length) =
                (if random.u8(..16) == 0 { 8 } else { MEMORY }, [8, 8, 8, 11, 0][random.usize(..5)]);
            let arguments =
                [pointer, random.u64(..4), (random.i64(..) >> random.u32(..64)) as u64, 0, MEMORY + 24, length];
            host.registers[..6].copy_from_slice(&arguments);
            if random.u8(..12) == 0 {
                host.drain();
            }
        });
        handlers.extend(linker.handlers);
        (scans, scripts) = (scans + followed, scripts + 1);
    }
    assert!(scripts > 250 && scans > 200, "{scripts} scripts ran, and {scans} hints were followed");
    let untested: Vec<_> =
        (Op::ALL.len()..EACH_CLAUSE).filter(|&number| !handlers.contains(&(number as u16))).collect();
    assert!(untested.is_empty(), "no script uses the sequences with handlers {untested:?}");
}

#[test]
fn the_fuzz_targets_take_good_input_and_noise() {
    let mut random = Rng::with_seed(1);
    script(b"a { trace(arg0); printf(\"%s\", copyinstr(arg4)); }");
    operands(b"-4@%edi 8@16(%rax,%rdx,4) 4f@%xmm1 8@sym(%rip)");
    for _ in 0..50 {
        let noise: Vec<u8> = (0..random.usize(..64)).map(|_| random.u8(..) >> random.u8(..8)).collect();
        [script, operands, bytecode].into_iter().for_each(|target| target(&noise));
    }
}
