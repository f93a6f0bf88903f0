/*
 * Blocks asked of the buffer pool and blocks read from files, by relation.
 *
 * pg_filenode_relation(0, FILENODE) gives a relation's name.
 */
#pragma D tool postgresql/buffer-reads
#pragma D option quiet

postgresql:::buffer-read-start
{
    @requests[args->database, args->relation] = count();
}

postgresql:::smgr-md-read-start
{
    self->start = timestamp;
}

postgresql:::smgr-md-read-done
/self->start/
{
    @reads[args->database, args->relation] = sum(args->bytes / 8192);
    @time[args->database, args->relation] = sum(timestamp - self->start);
    self->start = 0;
}

END
{
    normalize(@time, 1000);
    printf("%10s %10s %12s %10s %10s\n", "DATABASE", "FILENODE", "REQUESTS", "READS", "READ_US");
    printa("%10d %10d %@12d %@10d %@10d\n", @requests, @reads, @time);
}
