/*
 * Where each thread's time goes, waiting included: samples of native stacks.
 */
#pragma D tool native/wall-profile
#pragma D option quiet

/* An odd rate stays out of step with the program's own timers. */
wall-49
{
    @stacks[threadname, ustack()] = count();
}
