/*
 * Where the CPU time goes: samples of native stacks, the hottest last.
 */
#pragma D tool native/cpu-profile
#pragma D option quiet

/* An odd rate stays out of step with the program's own timers. */
profile-199
{
    @stacks[ustack()] = count();
}
