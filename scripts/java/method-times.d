/*
 * Time in each method, with and without its callees. It takes an argument as java/method-counts does.
 */
#pragma D tool java/method-times
#pragma D option quiet
#pragma D option defaultarg=a.out

self int depth;
self uint64_t charged;

/*
 * Calls are paired by depth. A constructor has no `return` if the one that it calls first throws, so constructors count
 * toward their callers. The pattern leaves out the names that start with `<`.
 */
java:$$1*:[!9-?]*:entry
{
    self->charged_before[++self->depth] = self->charged;
    self->start[self->depth] = timestamp;
    @calls[probemod, probefunc] = count();
}

java:$$1*:[!9-?]*:return
/self->depth/
{
    this->total = timestamp - self->start[self->depth];
    this->own = this->total - (self->charged - self->charged_before[self->depth]);
    self->charged += this->own;
    @own[probemod, probefunc] = sum(this->own);
    @total[probemod, probefunc] = sum(this->total);
    self->start[self->depth] = 0;
    self->charged_before[self->depth--] = 0;
}

END
{
    normalize(@own, 1000);
    normalize(@total, 1000);
    printf("%12s %12s %10s  %s\n", "SELF_US", "TOTAL_US", "CALLS", "METHOD");
    printa("%@12d %@12d %@10d  %s.%s\n", @own, @total, @calls);
}
