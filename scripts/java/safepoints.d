/*
 * Why every Java thread is stopped, for how long, and how long stopping them takes.
 */
#pragma D tool java/safepoints
#pragma D option quiet

hs_private:::safepoint-begin
{
    self->start = timestamp;
    self->operation = "Cleanup";
    self->reached = 0;
}

hotspot:::vmops-begin
/self->start && !self->reached/
{
    self->operation = args->operation;
    self->reached = timestamp;
    @reach[self->operation] = max((timestamp - self->start) / 1000);
}

hs_private:::safepoint-end
/self->start/
{
    this->us = (timestamp - self->start) / 1000;
    @count[self->operation] = count();
    @total[self->operation] = sum(this->us);
    @longest[self->operation] = max(this->us);
    self->start = 0;
}

END
{
    printf("%-32s %8s %10s %10s %12s\n", "OPERATION", "COUNT", "TOTAL_US", "MAX_US", "MAX_REACH_US");
    setopt("aggsortpos", "1");
    printa("%-32s %@8d %@10d %@10d %@12d\n", @count, @total, @longest, @reach);
    setopt("aggsortpos", "0");
}
