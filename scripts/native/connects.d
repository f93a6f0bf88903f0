/*
 * Each connection that is made, or cannot be.
 */
#pragma D tool native/connects
#pragma D option quiet

BEGIN
{
    printf("%7s %-16s %10s %-11s  %s\n", "PID", "THREAD", "TIME_US", "PROTOCOL", "ADDRESS");
}

syscall::connect:entry
{
    self->to = stringof(args->addr);
    self->fd = args->sockfd;
    self->start = timestamp;
}

/* A socket that does not block returns at once, and its outcome comes later. */
syscall::connect:return
/self->start/
{
    printf("%7d %-16s %10d %-11s  %s: %s\n", pid, threadname, (timestamp - self->start) / 1000,
        fds[self->fd].fi_protocol, self->to, arg0 == 0 ? "connected" : strerror(errno));
    self->start = 0;
}
