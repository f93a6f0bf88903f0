/*
 * Calls of each method of the application, or of the classes that start with an argument such as com.example.
 */
#pragma D tool java/method-counts
#pragma D option quiet
#pragma D option defaultarg=a.out

java:$$1*::entry
{
    @calls[probemod, probefunc] = count();
}

END
{
    printf("%12s  %s\n", "CALLS", "METHOD");
    printa("%@12d  %s.%s\n", @calls);
}
