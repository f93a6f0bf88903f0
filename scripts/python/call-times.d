/*
 * Time in each Python function, with and without its callees.
 */
#pragma D tool python/call-times
#pragma D option quiet

self int depth;
self uint64_t callees[int];

/* The line tells apart the methods of one name in a file. */
python:::function-entry
{
    self->depth++;
    self->start[self->depth] = timestamp;
    self->line[self->depth] = args->line;
}

/* A function that was entered before tracing began returns at depth 0. */
python:::function-return
/self->depth/
{
    this->ns = timestamp - self->start[self->depth];
    this->line = self->line[self->depth];
    @own[args->function, args->filename, this->line] = sum(this->ns - self->callees[self->depth]);
    @total[args->function, args->filename, this->line] = sum(this->ns);
    @calls[args->function, args->filename, this->line] = count();
    self->start[self->depth] = 0;
    self->line[self->depth] = 0;
    self->callees[self->depth] = 0;
    self->depth--;
    self->callees[self->depth] += this->ns;
}

END
{
    normalize(@own, 1000);
    normalize(@total, 1000);
    printf("%12s %12s %10s  %s\n", "SELF_US", "TOTAL_US", "CALLS", "FUNCTION");
    printa("%@12d %@12d %@10d  %s (%s:%d)\n", @own, @total, @calls);
}
