/*
 * Calls of the functions that match a pattern, and their time with and without one another.
 */
#pragma D tool native/function-times
#pragma D option quiet

self int64_t counted;

/*
 * A call is known by its stack pointer, which is the same at its entry and at its return. So one that an exception or a
 * longjmp leaves is never taken for another. A function and the one that it jumps to share theirs, hence the name.
 */
pid$target::$1:entry
{
    self->start[uregs[R_SP], probefunc] = timestamp;
    self->before[uregs[R_SP], probefunc] = self->counted + 1;
    @calls[probemod, probefunc] = count();
}

pid$target::$1:return
/self->start[uregs[R_SP], probefunc]/
{
    this->ns = timestamp - self->start[uregs[R_SP], probefunc];
    this->own = this->ns - (self->counted + 1 - self->before[uregs[R_SP], probefunc]);
    self->counted += this->own;
    @total[probemod, probefunc] = sum(this->ns);
    @own[probemod, probefunc] = sum(this->own);
    @longest[probemod, probefunc] = max(this->ns);
    self->start[uregs[R_SP], probefunc] = 0;
    self->before[uregs[R_SP], probefunc] = 0;
}

END
{
    normalize(@total, 1000);
    normalize(@own, 1000);
    normalize(@longest, 1000);
    printf("%12s %12s %10s %10s  %s\n", "TOTAL_US", "SELF_US", "MAX_US", "CALLS", "FUNCTION");
    printa("%@12d %@12d %@10d %@10d  %s`%s\n", @total, @own, @longest, @calls);
}
