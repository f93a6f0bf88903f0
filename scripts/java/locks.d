/*
 * Which locks, semaphores and latches of java.util.concurrent threads wait for, for how long, and where.
 */
#pragma D tool java/locks
#pragma D option quiet

/* A wait is counted here, as a deadlocked thread never runs again. */
java:::lock-wait
{
    @where[args->class, jstack(16)] = count();
    @waits[args->class] = count();
    self->start = timestamp;
}

java:::lock-waited
/self->start/
{
    this->us = (timestamp - self->start) / 1000;
    @timed[args->class] = count();
    @total[args->class] = sum(this->us);
    @longest[args->class] = max(this->us);
    self->start = 0;
}

END
{
    trunc(@where, 5);
    printa("Parked %@d times on a %s at%-4k\n", @where);
    printf("%8s %8s %12s %10s  %s\n", "WAITS", "TIMED", "TOTAL_US", "MAX_US", "CLASS OF THE LOCK");
    setopt("aggsortpos", "2");
    printa("%@8d %@8d %@12d %@10d  %s\n", @waits, @timed, @total, @longest);
    setopt("aggsortpos", "0");
}
