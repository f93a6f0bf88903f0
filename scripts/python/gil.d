/*
 * Which threads hold the GIL and where, and which wait for it.
 */
#pragma D tool python/gil
#pragma D option quiet
#pragma D option hideruntime

wall-199
{
    this->status = curlwpsinfo->pr_status;
    @holding[threadname] = avg(this->status == "holding the GIL" ? 100 : 0);
    @waiting[threadname] = avg(this->status == "waiting for the GIL" ? 100 : 0);
    if (this->status == "holding the GIL")
        @where[threadname, jstack(24)] = count();
}

END
{
    trunc(@where, 5);
    printa("\"%s\" held the GIL at%-4k    in %@d samples\n\n", @where);
    printf("%9s %9s  %s\n", "HOLDING_%", "WAITING_%", "THREAD");
    printa("%@9d %@9d  %s\n", @holding, @waiting);
}
