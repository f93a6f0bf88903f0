//! The names and types of system calls' arguments, and `strerror`.

mod common;

use std::ffi::CStr;
use std::fs;

use common::*;

fn on_calls(script: &str) -> Cmd {
    rdtrace(["-qn", script, "-c", &c("syscalls/arguments.c", &[])])
}

#[test]
fn arguments_have_the_names_and_types_of_the_man_pages() {
    let script = r#"
        syscall::umask:entry { self->on = args->mask == 0123; }
        syscall::open:entry, syscall::openat:entry /self->on/ { printf("%s %o\n", args->pathname, args->flags); }
        syscall::openat:entry /self->on/ { printf("%d %s %o\n", args[0], args[1], args->mode); }
        syscall:::return /self->on && args->result == -1/ { printf("%s: %s\n", probefunc, strerror(errno)); }
        syscall::writev:entry, syscall::pwritev*:entry /self->on/ {
            printf("%d %s\n", args->fd, copyinstr((uintptr_t)args->iov[1].iov_base, args->iov[1].iov_len));
        }
        syscall::fstat:entry /self->on/ { self->status = args->statbuf; }
        syscall::fstat:return /self->status/ { printf("%d bytes\n", self->status->st_size); }
        syscall::connect:entry /args->addr->sa_family == AF_INET/ {
            this->to = (struct sockaddr_in *)args->addr;
            printf("%s:%d\n", inet_ntoa(&this->to->sin_addr), ntohs(this->to->sin_port));
        }
        syscall::poll:entry { printf("%d %d\n", args->nfds, args->fds[1].events); }
        syscall::clock_nanosleep:entry { printf("%d ns\n", args->request->tv_nsec); }
        syscall::rt_sigaction:entry /self->on/ { printf("%d %d\n", args->signum, args->act->sa_mask); }
        syscall::execve:entry /self->on/ { printf("%s %s\n", args->pathname, stringof(args->argv[1])); }"#;
    let expected = "/missing/one 0\nopen: No such file or directory\n\
        /missing/two 101\n-100 /missing/two 640\nopenat: No such file or directory\n\
        50 defgh\n8 bytes\n127.0.0.1:8125\nconnect: Socket operation on non-socket\n\
        2 4\n777 ns\n10 6\n/missing/three first\nexecve: No such file or directory";
    for engine in ENGINES {
        assert_eq!(on_calls(script).engine(engine).run().success().trim_end(), expected);
    }
}

#[test]
fn an_argument_on_which_the_calls_differ_is_refused_with_their_names() {
    let refusal = |script| on_calls(script).run();
    refusal("syscall::open*:entry { trace(args->pathname); }")
        .exits(1)
        .says("`syscall::open_by_handle_at:entry` has no argument called `pathname`");
    refusal("syscall::read:entry, syscall::readv:entry { trace(args[1]); }")
        .exits(1)
        .says("one type in `syscall::read:entry` and another in `syscall::readv:entry`");
}

#[test]
fn a_listing_shows_the_arguments() {
    let out = rdtrace(["-lvn", "syscall::openat:"]).run();
    for line in ["args[1]: string  (args->pathname)", "args[3]: mode_t  (args->mode)", "args[0]: long  (args->result)"]
    {
        assert!(out.success().contains(line), "{out:?}");
    }
}

#[test]
fn strerror_says_what_the_c_library_says() {
    let numbers = || (-1..140).chain([i32::MIN + 1, i32::MAX]);
    // SAFETY: the text is copied at once, and no other thread of this test asks for an unknown error's.
    let text = |number| unsafe { CStr::from_ptr(libc::strerror(number)) }.to_str().unwrap().to_owned();
    let prints: String = numbers().map(|number| format!(r#"printf("%s\n", strerror({number} + errno));"#)).collect();
    let script = format!("pid$target:a.out:main:entry {{ {prints} }}");
    for engine in ENGINES {
        let out = on_calls(&script).engine(engine).run();
        assert_eq!(Vec::from_iter(out.success().trim_end().lines()), Vec::from_iter(numbers().map(text)));
    }
}

/// Each type that D's library defines for system calls, with its members. The C library has no `kernel_sigaction`.
fn structures() -> Vec<(String, Vec<&'static str>)> {
    let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let structure = |text: &'static str| {
        let ((head, body), tail) = (text.split_once(" {")?, text.rsplit_once("} ").unwrap_or_default().1);
        let name = if head.starts_with("typedef") { tail.trim_end().trim_end_matches(';') } else { head };
        let declarators = body.rsplit_once('}')?.0.split([',', ';']).filter_map(|it| it.split('[').next());
        let members = declarators.filter_map(|it| it.rsplit(|c| !is_name(c)).next());
        Some((name.to_owned(), members.filter(|member| !["", "__unused"].contains(member)).collect()))
    };
    let definitions = include_str!("../src/arch/x86_64/calls/structures.d").split("\n\n");
    definitions.filter(|text| !text.contains("kernel_sigaction")).filter_map(structure).collect()
}

#[test]
fn structures_are_laid_out_as_the_c_compiler_lays_them_out() {
    let headers = "stddef stdio fcntl poll sched signal time utime netinet/in sys/epoll sys/resource sys/sem sys/stat \
        sys/sysinfo sys/time sys/times sys/uio sys/un sys/utsname sys/vfs linux/openat2 linux/sched";
    let structures = structures();
    assert!(structures.len() > 25);
    let mut prints = String::new();
    for (name, members) in structures {
        prints += &format!("printf(\"{name} %lu\\n\", sizeof({name}));\n");
        for member in members {
            let place = format!("offsetof({name}, {member}), sizeof((({name} *)0)->{member})");
            prints += &format!("printf(\"{member} %lu %lu\\n\", {place});\n");
        }
    }
    let folder = scratch();
    let includes: String = headers.split(' ').map(|header| format!("#include <{header}.h>\n")).collect();
    fs::write(folder.path().join("layout.c"), format!("{includes}int main(void) {{ {prints} }}")).unwrap();
    command("cc").args(["-D_GNU_SOURCE", "layout.c"]).current_dir(&folder).run().success();
    let in_d = rdtrace(["-qn", &format!("BEGIN {{ {prints} exit(0); }}")]).run();
    assert_eq!(in_d.success().trim_end(), command(folder.path().join("a.out")).run().success().trim_end());
}

#[test]
fn a_script_may_define_such_a_structure_for_itself() {
    let script = r#"struct iovec { char *text; long length; };
        syscall::writev:entry { printf("%d\n", args->iov->length); }"#;
    assert_eq!(on_calls(script).run().success().trim_end(), "3");
}
