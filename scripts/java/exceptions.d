/*
 * Exceptions as they are created, caught or not: by stack, by message and by class.
 */
#pragma D tool java/exceptions
#pragma D option quiet

java:::exception
{
    @where[args->class, jstack(12)] = count();
    @messages[args->class, substr(args->message, 0, 120)] = count();
    @classes[args->class] = count();
}

END
{
    trunc(@where, 5);
    printa("Created %@d of %s at%-4k\n", @where);
    trunc(@messages, 10);
    printf("%10s  %s\n", "COUNT", "COMMONEST MESSAGES");
    printa("%@10d  %s: %s\n", @messages);
    printf("\n%10s  %s\n", "COUNT", "CLASS");
    printa("%@10d  %s\n", @classes);
}
