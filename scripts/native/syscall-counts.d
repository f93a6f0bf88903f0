/*
 * System calls and their failures, by name.
 */
#pragma D tool native/syscall-counts
#pragma D option quiet

syscall:::entry
{
    @calls[probefunc] = count();
}

syscall:::return
/errno != 0/
{
    @errors[probefunc] = count();
}

END
{
    printf("%10s %10s  %s\n", "CALLS", "ERRORS", "SYSCALL");
    printa("%@10d %@10d  %s\n", @calls, @errors);
}
