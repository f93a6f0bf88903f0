/*
 * The distribution of statement times, by the statement's first word.
 */
#pragma D option quiet

self uint64_t start;
self string verb;

/*
 * query-start misses prepared statements and query-done misses failures. statement-status sees them all: it fires
 * for each message of a statement, and with NULL when the backend goes idle.
 */
postgresql:::query-execute-start
/self->start/
{
    self->executed = 1;
}

postgresql:::statement-status
/self->executed/
{
    @latency[strjoin(self->verb, " (us)")] = quantize((timestamp - self->start) / 1000);
}

postgresql:::statement-status
/self->executed || arg0 == NULL/
{
    self->executed = 0;
    self->start = 0;
}

postgresql:::statement-status
/arg0 != NULL/
{
    self->start = self->start ? self->start : timestamp;
    self->verb = toupper(strtok(args->query, " \t\r\n(;"));
}
