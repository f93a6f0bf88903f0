//! Running a seccomp filter, which is classic BPF, as the kernel would.

use libc::sock_filter;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// What `filter` says of a system call; `None` for an instruction that is not known here.
pub fn run(filter: &[sock_filter], number: i64, arguments: [u64; 6]) -> Option<u32> {
    use libc::*;
    let mut data = vec![number as u32, AUDIT_ARCH_X86_64, 0, 0];
    data.extend(arguments.iter().flat_map(|&argument| [argument as u32, (argument >> 32) as u32]));
    let (mut a, mut x, mut memory) = (0u32, 0u32, [0u32; BPF_MEMWORDS as usize]);
    let mut next = 0;
    loop {
        let &sock_filter { code, jt, jf, k } = filter.get(next)?;
        let code = u32::from(code);
        let operand = if code & BPF_X != 0 { x } else { k };
        let branch = |taken: bool| usize::from(if taken { jt } else { jf });
        next += 1;
        match (code & 7, code & 0xf0) {
            (BPF_LD, BPF_ABS) => a = *data.get(k as usize / 4)?,
            (BPF_LD, BPF_IMM) => a = k,
            (BPF_LD, BPF_MEM) => a = *memory.get(k as usize)?,
            (BPF_LDX, BPF_IMM) => x = k,
            (BPF_LDX, BPF_MEM) => x = *memory.get(k as usize)?,
            (BPF_ST, _) => *memory.get_mut(k as usize)? = a,
            (BPF_STX, _) => *memory.get_mut(k as usize)? = x,
            (BPF_ALU, BPF_AND) => a &= operand,
            (BPF_ALU, BPF_OR) => a |= operand,
            (BPF_JMP, BPF_JA) => next += k as usize,
            (BPF_JMP, BPF_JEQ) => next += branch(a == operand),
            (BPF_JMP, BPF_JGT) => next += branch(a > operand),
            (BPF_JMP, BPF_JGE) => next += branch(a >= operand),
            (BPF_JMP, BPF_JSET) => next += branch(a & operand != 0),
            (BPF_RET, BPF_K) => return Some(k),
            (BPF_RET, _) => return Some(a),
            _ => return None,
        }
    }
}
