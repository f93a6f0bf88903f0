/*
 * Where memory is allocated: bytes by stack and by class, estimated from a sample in each 512 KiB.
 */
#pragma D tool java/allocations
#pragma D option quiet

java:::object-sample
{
    @where[args->class, jstack(8)] = sum(args->bytes);
    @bytes[args->class] = sum(args->bytes);
    @objects[args->class] = sum(args->bytes / args->size);
    @samples[args->class] = count();
}

END
{
    trunc(@where, 5);
    printa("About %@d bytes of %s at%-4k\n", @where);
    printf("%14s %12s %8s  %s\n", "BYTES", "OBJECTS", "SAMPLES", "CLASS");
    printa("%@14d %@12d %@8d  %s\n", @bytes, @objects, @samples);
}
