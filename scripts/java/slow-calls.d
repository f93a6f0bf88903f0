/*
 * Each call of CLASS METHOD that takes 10 ms, or as many ms as a third argument says, with its arguments.
 */
#pragma D tool java/slow-calls
#pragma D option quiet
#pragma D option defaultargs

inline int64_t least = $$3 == "" ? 10 : $3;

self int depth;

BEGIN
{
    printf("%-20s %8s %10s  %s\n", "TIME", "TID", "MS", "CALL");
}

java:$$1:$$2:entry
{
    self->start[++self->depth] = timestamp;
}

java:$$1:$$2:return
/self->depth/
{
    this->us = (timestamp - self->start[self->depth]) / 1000;
    self->start[self->depth--] = 0;
    @us[probemod, probefunc] = quantize(this->us);
    if (this->us >= 1000 * least)
        printf("%-20Y %8d %6d.%03d  %s.%s(%s)%s%s\n", walltimestamp, tid, this->us / 1000, this->us % 1000, probemod,
            probefunc, args->arguments, args->exception != NULL ? " threw " : "", args->exception);
}

END
{
    printa("\nMicroseconds in %s.%s%@d", @us);
}
