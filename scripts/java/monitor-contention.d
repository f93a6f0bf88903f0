/*
 * Which `synchronized` locks threads wait for, for how long, and where.
 */
#pragma D tool java/monitor-contention
#pragma D option quiet
#pragma D option hideruntime

/* The stack is taken here, as the thread is about to wait anyway and does not yet hold the lock. */
hotspot:::monitor-contended-enter
{
    @where[args->class_name, jstack(24)] = count();
    @waits[args->class_name] = count();
    self->start = timestamp;
}

/* This never fires for a deadlocked thread, nor for a virtual thread that left its carrier to wait. */
hotspot:::monitor-contended-entered
/self->start/
{
    this->us = (timestamp - self->start) / 1000;
    @timed[args->class_name] = count();
    @total[args->class_name] = sum(this->us);
    @longest[args->class_name] = max(this->us);
    self->start = 0;
}

END
{
    trunc(@where, 5);
    printa("Blocked %@d times on a %s at%-4k\n", @where);
    printf("%8s %8s %12s %10s  %s\n", "WAITS", "TIMED", "TOTAL_US", "MAX_US", "CLASS OF THE LOCK");
    setopt("aggsortpos", "2");
    printa("%@8d %@8d %@12d %@10d  %s\n", @waits, @timed, @total, @longest);
    setopt("aggsortpos", "0");
}
