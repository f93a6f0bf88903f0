/*
 * Each wait for a table, row, transaction or advisory lock, with the statement that waited.
 */
#pragma D tool postgresql/lock-waits
#pragma D option quiet

inline string lock_kind[uint32_t type] =
    type == 0 ? "relation" : type == 1 ? "extend" : type == 2 ? "frozenid" : type == 3 ? "page" :
    type == 4 ? "tuple" : type == 5 ? "transactionid" : type == 6 ? "virtualxid" : type == 7 ? "spectoken" :
    type == 8 ? "object" : type == 10 ? "advisory" : "other";

inline string lock_mode[int mode] =
    mode == 1 ? "AccessShare" : mode == 2 ? "RowShare" : mode == 3 ? "RowExclusive" :
    mode == 4 ? "ShareUpdateExclusive" : mode == 5 ? "Share" : mode == 6 ? "ShareRowExclusive" :
    mode == 7 ? "Exclusive" : "AccessExclusive";

self string query;
self uint64_t start;
self uint32_t type;
self int mode;
self int slept;

BEGIN
{
    printf("%8s %8s  %-13s %-20s %-7s  %s\n", "PID", "MS", "LOCK", "MODE", "OUTCOME", "STATEMENT");
}

syscall::epoll_*wait*:entry
/self->start/
{
    self->slept = 1;
}

/* PostgreSQL 17 fires both lock probes for a NOWAIT or SKIP LOCKED request that it refuses, which is no wait. */
postgresql:::lock-wait-done
/!self->slept/
{
    self->start = 0;
}

/* A wait that ends in a timeout or a deadlock never reaches lock-wait-done, and a function may catch the error. */
postgresql:::lock-wait-start,
postgresql:::lock-wait-done,
postgresql:::transaction-abort,
postgresql:::statement-status
/self->start/
{
    printf("%8d %8d  %-13s %-20s %-7s  %s\n", pid, (timestamp - self->start) / 1000000, lock_kind[self->type],
        lock_mode[self->mode], probename == "lock-wait-done" ? "granted" : "failed", self->query);
    self->start = 0;
}

postgresql:::lock-wait-start
{
    self->start = timestamp;
    self->slept = 0;
    self->type = args->lock_type;
    self->mode = args->mode;
}

postgresql:::statement-status
/arg0 != NULL/
{
    self->query = args->query;
}
