/*
 * Each Java thread that starts or stops.
 */
#pragma D tool java/threads
#pragma D option quiet

BEGIN
{
    printf("%-20s  %-5s %6s %8s  %s\n", "TIME", "EVENT", "ID", "TID", "NAME");
}

hotspot:::thread-start,
hotspot:::thread-stop
{
    printf("%-20Y  %-5s %6d %8d  %s%s\n", walltimestamp, probename == "thread-start" ? "start" : "stop",
        args->thread_id, args->native_id, args->thread_name, args->daemon ? " (daemon)" : "");
}
