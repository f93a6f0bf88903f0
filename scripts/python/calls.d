/*
 * Calls of each Python function. Resuming a generator counts as a call.
 */
#pragma D option quiet

python:::function-entry
{
    @calls[args->function, args->filename] = count();
}

END
{
    printf("%12s  %s\n", "CALLS", "FUNCTION");
    printa("%@12d  %s (%s)\n", @calls);
}
