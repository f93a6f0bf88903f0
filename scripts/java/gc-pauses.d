/*
 * Each pause for garbage collection, then their distribution.
 */
#pragma D option quiet

BEGIN
{
    printf("%-20s  %-28s %10s\n", "TIME", "OPERATION", "PAUSE_US");
}

/* The VM thread runs every pause, inside an operation whose name tells the kind. */
hotspot:::vmops-begin
{
    self->operation = args->operation;
}

/* A young collection that fails goes on to a full one, within the same pause. */
hotspot:::gc-begin
/self->depth++ == 0/
{
    self->start = timestamp;
}

hotspot:::gc-end
/self->depth && --self->depth == 0/
{
    this->us = (timestamp - self->start) / 1000;
    printf("%-20Y  %-28s %10d\n", walltimestamp, self->operation, this->us);
    @pauses["pause (us)"] = quantize(this->us);
}
