/*
 * Calls of each Java method. An argument such as com/example keeps to classes that start with it.
 */
#pragma D tool java/method-counts
#pragma D option quiet
#pragma D option defaultargs

hotspot:::method-entry
/index(args->class_name, $$1) == 0/
{
    @calls[args->class_name, args->method_name] = count();
}

END
{
    printf("%12s  %s\n", "CALLS", "METHOD");
    printa("%@12d  %s.%s\n", @calls);
}
