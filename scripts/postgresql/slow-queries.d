/*
 * Each statement that takes 100 ms or more. An argument sets another limit, in ms.
 */
#pragma D tool postgresql/slow-queries
#pragma D option quiet
#pragma D option defaultargs

inline uint64_t limit_ms = $$1 == "" ? 100 : strtoll($$1);

self uint64_t start;
self string query;

BEGIN
{
    printf("%-20s %8s %8s  %s\n", "TIME", "PID", "MS", "STATEMENT");
}

/*
 * query-start misses prepared statements and query-done misses failures. statement-status sees them all: it fires
 * for each message of a statement, and with NULL when the backend goes idle.
 */
postgresql:::query-execute-start
/self->start/
{
    self->executed = 1;
}

/* A statement can wait for a lock, and fail, before it executes. A backend that is terminated never goes idle. */
postgresql:::statement-status,
proc:::exit
/self->start && (self->executed || arg0 == NULL || probename == "exit") &&
    (this->ms = (timestamp - self->start) / 1000000) >= limit_ms/
{
    printf("%-20Y %8d %8d  %s\n", walltimestamp, pid, this->ms, self->query);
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
    self->query = args->query;
}
