/*
 * Calls of each Python function. Resuming a generator counts as a call, at the line where it had stopped.
 */
#pragma D tool python/calls
#pragma D option quiet

/* The line tells apart the methods of one name in a file. */
python:::function-entry
{
    @calls[args->function, args->filename, args->line] = count();
}

END
{
    printf("%12s  %s\n", "CALLS", "FUNCTION");
    printa("%@12d  %s (%s:%d)\n", @calls);
}
