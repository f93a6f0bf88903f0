/*
 * Bytes allocated, by class. JDK 17 has true sizes only with -XX:-UseTLAB, and not under Serial or Parallel.
 */
#pragma D tool java/allocated-bytes
#pragma D option quiet

hotspot:::object-alloc
{
    @bytes[args->class_name] = sum(args->size);
    @objects[args->class_name] = count();
}

END
{
    printf("%14s %12s  %s\n", "BYTES", "OBJECTS", "CLASS");
    printa("%@14d %@12d  %s\n", @bytes, @objects);
}
