/*
 * Each file that is opened, or cannot be.
 */
#pragma D tool native/opens
#pragma D option quiet

BEGIN
{
    printf("%7s %-16s %4s %10s  %s\n", "PID", "THREAD", "FD", "TIME_US", "PATH");
}

/* The path is read at the return, since the call itself says whether it can be. */
syscall::open:entry, syscall::creat:entry     { self->path = arg0; self->start = timestamp; }
syscall::openat:entry, syscall::openat2:entry { self->path = arg1; self->start = timestamp; }

syscall::open:return, syscall::creat:return, syscall::openat:return, syscall::openat2:return
/self->start/
{
    this->us = (timestamp - self->start) / 1000;
    self->start = 0;
    if (arg0 >= 0)
        printf("%7d %-16s %4d %10d  %s\n", pid, threadname, arg0, this->us, fds[arg0].fi_pathname);
    else
        printf("%7d %-16s %4s %10d  %s: %s\n", pid, threadname, "-", this->us,
            errno == EFAULT || self->path == NULL ? "?" : copyinstr(self->path), strerror(errno));
}
