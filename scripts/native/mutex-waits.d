/*
 * Where threads wait for pthread mutexes and read-write locks, and for how long.
 */
#pragma D tool native/mutex-waits
#pragma D option quiet

pid$target::pthread_mutex_lock:entry, pid$target::pthread_mutex_timedlock:entry,
pid$target::pthread_rwlock_rdlock:entry, pid$target::pthread_rwlock_wrlock:entry
{
    self->lock = arg0;
}

/* Only a thread that must wait goes to the kernel. It is counted here, as a deadlocked thread never returns. */
syscall::futex:entry
/self->lock && !self->start/
{
    self->where = ustack(12);
    self->start = timestamp;
    @waits[self->lock, self->where] = count();
}

pid$target::pthread_mutex_lock:return, pid$target::pthread_mutex_timedlock:return,
pid$target::pthread_rwlock_rdlock:return, pid$target::pthread_rwlock_wrlock:return
{
    if (self->start)
        @total[self->lock, self->where] = sum((timestamp - self->start) / 1000);
    self->lock = 0;
    self->start = 0;
}

wall-once
/!self->start && (index(curlwpsinfo->pr_lock, "mutex ") == 0 || index(curlwpsinfo->pr_lock, "rwlock ") == 0)/
{
    @earlier[curlwpsinfo->pr_lock, curlwpsinfo->pr_holdername, ustack(12)] = count();
}

END
{
    printa("%@d threads were already waiting for %s, held by %s, at%-4k\n", @earlier);
    setopt("aggsortpos", "1");
    printa("Waited %@d times, for %@d us in the waits that ended, for lock %#x at%-4k\n", @waits, @total);
    setopt("aggsortpos", "0");
}
