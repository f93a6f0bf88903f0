/*
 * Each program that is run, with its arguments.
 */
#pragma D tool native/execs
#pragma D option quiet

BEGIN
{
    printf("%7s %7s  %s\n", "PID", "PPID", "COMMAND");
}

proc:::exec-success
{
    printf("%7d %7d  %s\n", pid, ppid, curpsinfo->pr_cmdline);
}
