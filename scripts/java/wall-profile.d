/*
 * Where each thread's time goes, waiting included: samples of Java and native stacks.
 */
#pragma D tool java/wall-profile
#pragma D option quiet

/* An odd rate stays out of step with the program's own timers. */
wall-49
{
    @stacks[threadname, jstack()] = count();
}
