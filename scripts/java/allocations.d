/*
 * Objects allocated, by class.
 */
#pragma D tool java/allocations
#pragma D option quiet

hotspot:::object-alloc
{
    @objects[args->class_name] = count();
}

END
{
    printf("%12s  %s\n", "OBJECTS", "CLASS");
    printa("%@12d  %s\n", @objects);
}
