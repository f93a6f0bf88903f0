/*
 * Bytes allocated, by class. A running JDK 17 reports true sizes only with -XX:-UseTLAB.
 */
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
