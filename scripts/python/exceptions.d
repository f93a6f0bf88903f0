/*
 * Exceptions as they are raised, caught or not: by place, by message and by class.
 */
#pragma D tool python/exceptions
#pragma D option quiet

/* These three only end a loop or a generator. */
python:::exception
/args->class_name != "StopIteration" && args->class_name != "StopAsyncIteration" && args->class_name != "GeneratorExit"/
{
    @where[args->class_name, args->function, args->filename, args->line] = count();
    @messages[args->class_name, substr(args->message, 0, 120)] = count();
    @classes[args->class_name] = count();
}

END
{
    trunc(@where, 10);
    printf("%10s  %s\n", "COUNT", "COMMONEST PLACES");
    printa("%@10d  %s in %s (%s:%d)\n", @where);
    trunc(@messages, 10);
    printf("\n%10s  %s\n", "COUNT", "COMMONEST MESSAGES");
    printa("%@10d  %s: %s\n", @messages);
    printf("\n%10s  %s\n", "COUNT", "CLASS");
    printa("%@10d  %s\n", @classes);
}
