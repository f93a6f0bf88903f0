/*
 * Time in each system call, waiting included.
 */
#pragma D tool native/syscall-times
#pragma D option quiet

syscall:::entry
{
    self->start = timestamp;
}

syscall:::return
/self->start/
{
    this->ns = timestamp - self->start;
    @total[probefunc] = sum(this->ns);
    @longest[probefunc] = max(this->ns);
    @calls[probefunc] = count();
    self->start = 0;
}

END
{
    normalize(@total, 1000);
    normalize(@longest, 1000);
    printf("%12s %10s %10s  %s\n", "TOTAL_US", "MAX_US", "CALLS", "SYSCALL");
    printa("%@12d %@10d %@10d  %s\n", @total, @longest, @calls);
}
