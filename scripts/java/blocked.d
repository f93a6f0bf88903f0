/*
 * Where threads block on `synchronized` locks, in a JVM that has no flags.
 */
#pragma D option quiet
#pragma D option aggsortpos=1

/* Where a thread that has given up spinning waits: `EnterI` in JDK 17, and `enter_internal` in JDK 25. */
pid$target:libjvm:ObjectMonitor::[Ee]nter*[Il]:entry
{
    self->where = jstack(16);
    self->start = timestamp;
}

pid$target:libjvm:ObjectMonitor::[Ee]nter*[Il]:return
/self->start/
{
    @waits[self->where] = count();
    @total[self->where] = sum((timestamp - self->start) / 1000);
    self->start = 0;
}

END
{
    printa("Blocked %@d times, for %@d us in all, at%-4k\n", @waits, @total);
}
