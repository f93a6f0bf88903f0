/*
 * Each pause for garbage collection, then their distribution.
 */
#pragma D tool java/gc-pauses
#pragma D option quiet

BEGIN
{
    printf("%-20s  %-28s %10s\n", "TIME", "OPERATION", "PAUSE_US");
}

/* A young collection that fails goes on to a full one, and the application stays stopped from the first to the last. */
hotspot:::gc-begin
/!self->start/
{
    self->start = timestamp;
}

hotspot:::gc-end
/self->start/
{
    self->end = timestamp;
}

/* The VM thread runs every pause, inside an operation whose name tells the kind. */
hotspot:::vmops-end
/self->end/
{
    this->us = (self->end - self->start) / 1000;
    printf("%-20Y  %-28s %10d\n", walltimestamp, args->operation, this->us);
    @pauses["pause (us)"] = quantize(this->us);
    self->start = 0;
    self->end = 0;
}
