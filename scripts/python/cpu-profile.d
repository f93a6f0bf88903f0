/*
 * Where the CPU time goes: samples of Python and native stacks, the hottest last.
 */
#pragma D tool python/cpu-profile
#pragma D option quiet

/* An odd rate stays out of step with the program's own timers. */
profile-199
{
    @stacks[jstack()] = count();
}
