/*
 * Each class as it is loaded, with the time and the thread.
 */
#pragma D tool java/class-loads
#pragma D option quiet

BEGIN
{
    began = timestamp;
    printf("%8s %8s  %-7s  %s\n", "MS", "TID", "FROM", "CLASS");
}

hotspot:::class-loaded
{
    printf("%8d %8d  %-7s  %s\n", (timestamp - began) / 1000000, tid, args->shared ? "archive" : "loader",
        args->class_name);
    @loaded = count();
}

END
{
    printa("%@d classes loaded\n", @loaded);
}
