/*
 * Each call of MODULE FUNCTION that takes 10 ms, or as many ms as a third argument says, with its arguments.
 */
#pragma D tool python/slow-calls
#pragma D option quiet
#pragma D option defaultargs

inline int64_t least = $$3 == "" ? 10 : $3;

/* A generator can outlive its caller, so each function has a depth of its own. */
self int depth[string, string];

BEGIN
{
    printf("%-20s %8s %10s  %s\n", "TIME", "TID", "MS", "CALL");
}

py:$$1:$$2:entry
{
    self->start[probemod, probefunc, ++self->depth[probemod, probefunc]] = timestamp;
}

py:$$1:$$2:return
/this->depth = self->depth[probemod, probefunc]/
{
    this->us = (timestamp - self->start[probemod, probefunc, this->depth]) / 1000;
    self->start[probemod, probefunc, this->depth] = 0;
    self->depth[probemod, probefunc]--;
    @us[probemod, probefunc] = quantize(this->us);
    if (this->us >= 1000 * least)
        printf("%-20Y %8d %6d.%03d  %s.%s(%s)%s%s\n", walltimestamp, tid, this->us / 1000, this->us % 1000, probemod,
            probefunc, args->arguments, args->exception != NULL ? " raised " : "", args->exception);
}

END
{
    printa("\nMicroseconds in %s.%s%@d", @us);
}
