/*
 * Where each thread's time goes, waiting included: samples of Python and native stacks.
 */
#pragma D tool python/wall-profile
#pragma D option quiet

/* An odd rate stays out of step with the program's own timers. */
wall-49
{
    @stacks[threadname, jstack()] = count();
}
