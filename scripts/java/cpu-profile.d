/*
 * Where the CPU time goes: samples of Java and native stacks, the hottest last, and then the hottest methods.
 */
#pragma D tool java/cpu-profile
#pragma D option quiet
#pragma D option hideruntime
#pragma D option hottest=10

/* An odd rate stays out of step with the program's own timers. */
profile-199
{
    @stacks[jstack()] = count();
}
