/*
 * Where threads block on `synchronized` locks, in a JVM that has no flags.
 */
#pragma D tool java/blocked
#pragma D option quiet
#pragma D option hideruntime

/*
 * Where a thread that has given up spinning waits: `EnterI` in JDK 17 and 21, and `enter_internal` in JDK 25. It is
 * counted here, as a deadlocked thread never returns.
 */
pid$target:libjvm:ObjectMonitor::[Ee]nter*[Il]:entry
{
    self->where = jstack(16);
    self->start = timestamp;
    @waits[self->where] = count();
}

/* A wait that is under way is timed from here. */
wall-once
/!self->start && curlwpsinfo->pr_status == "BLOCKED"/
{
    self->where = jstack(16);
    self->start = timestamp;
    @waits[self->where] = count();
}

pid$target:libjvm:ObjectMonitor::[Ee]nter*[Il]:return
/self->start/
{
    @total[self->where] = sum((timestamp - self->start) / 1000);
    self->start = 0;
}

/*
 * In JDK 25 a virtual thread leaves its carrier to wait, and nothing ties its return to its going. The pattern matches
 * in JDK 17 too. With a waiter in arg2, the thread is coming back from Object.wait.
 */
pid$target:libjvm:ObjectMonitor::*enter:entry
/probefunc == "ObjectMonitor::vthread_monitor_enter" && arg2 == NULL/
{
    @virtual[jstack(16)] = count();
}

END
{
    printa("Blocked %@d times in virtual threads, which cannot be timed, at%-4k\n", @virtual);
    setopt("aggsortpos", "1");
    printa("Blocked %@d times, for %@d us in the waits that ended, at%-4k\n", @waits, @total);
    setopt("aggsortpos", "0");
}
